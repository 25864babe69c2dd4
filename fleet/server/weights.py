"""Which folders a client may have the fleet read."""

from pathlib import Path
from typing import Any

from fleet.errors import describe
from fleet.server.refusals import Refusal
from fleet.sync.checkpoint import shards


def admit(weight_dir: Any, root: Path | None) -> Path:
    """A relative one lies under the root. Links and an index file are followed, and checked too."""
    if root is None:
        raise Refusal("set serve.weights_root to allow updates", 403, "forbidden")
    if not (isinstance(weight_dir, str) and weight_dir):
        raise Refusal("weight_dir: expected a path", param="weight_dir")

    def inside(path: Path) -> Path:
        if not path.resolve().is_relative_to(root):
            raise Refusal("weight_dir: it leads out of serve.weights_root", 403, "forbidden")
        if path.exists() and not (path.is_dir() or path.is_file()):  # a pipe would block for ever
            raise Refusal(f"weight_dir: {path} is not a plain file")
        return path.resolve()

    try:
        inside((folder := inside(root / weight_dir)) / "model.safetensors.index.json")
        for file in shards(folder):
            inside(file)
    except (OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(f"weight_dir: {describe(error)}", param="weight_dir") from error
    return folder
