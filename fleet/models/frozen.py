"""`weights.frozen`: the tensors of the checkpoint that a trainer may lack. It imports no torch."""

import fnmatch
import json
from collections.abc import Collection, Sequence
from pathlib import Path

from safetensors import safe_open

from fleet.errors import ConfigError


def frozen_among(names: Collection[str], patterns: Sequence[str]) -> set[str]:
    """Refuses a pattern that matches none of the checkpoint's names."""
    frozen = set[str]()
    for pattern in patterns:
        if not (matched := fnmatch.filter(names, pattern)):
            starts = sorted({".".join(name.split(".")[:2]) for name in names})
            raise ConfigError(
                f"weights.frozen: '{pattern}' matches no tensor of the checkpoint. A pattern has "
                f"to match a whole name, and the names begin with: {', '.join(starts[:12])}"
            )
        frozen.update(matched)
    return frozen


def check_frozen(folder: Path, patterns: Sequence[str]) -> None:
    """It reads the folder's index, or else its files' headers. With neither, it checks nothing."""
    if not patterns:
        return
    names = list[str]()
    if (index := folder / "model.safetensors.index.json").exists():
        names += json.loads(index.read_bytes())["weight_map"]
    for file in () if names else folder.glob("*.safetensors"):
        with safe_open(file, framework="numpy") as shard:
            names += shard.offset_keys()
    if names:
        frozen_among(names, patterns)
