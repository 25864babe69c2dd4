"""Find the model that a config names, and fetch its files."""

import json
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub

from fleet.errors import ConfigError, describe
from fleet.models.shape import Shape

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py"]
COPIES = ["*/*", "consolidated*"]  # of the weights, in other formats
MODELOPT_CONFIG = "hf_quant_config.json"  # where its older checkpoints say how they are quantized


@dataclass(frozen=True)
class Model:
    name: str
    """A hub name, an absolute path, or the name of a model that a profile brings."""
    revision: str | None
    """The hub commit, pinned so that every node starts from the same weights. None off the hub."""
    shape: Shape
    loader: Callable[[str], Path] | None = None
    """Gives the folder of a model that was found otherwise, such as one that a profile brings."""
    found_at: float = field(default=math.inf, compare=False)
    """For a user's folder, a time after which any file that was written may have other weights."""

    @classmethod
    def find(cls, name: str, *, revision: str | None = None) -> "Model":
        """In a folder, or else on the hub, of which it downloads only the config."""
        folder, commit, found_at = Path(os.path.expanduser(name)), None, math.inf
        try:
            if folder.is_dir():
                name, file = str(folder.resolve()), folder / "config.json"
                if not file.exists() and (folder / "adapter_config.json").exists():
                    raise ValueError(
                        "it holds a LoRA adapter, and no model. Merge it into its base model with "
                        "PEFT's merge_and_unload, or publish it to a fleet of the base model"
                    )
                if not (times := [one.stat().st_mtime for one in folder.glob("*.safetensors")]):
                    raise ValueError("the folder holds no .safetensors file")
                found_at = max(time.time(), *times)  # a file server's clock may be ahead
            else:
                file = _download_config(name, revision)
                commit = file.parent.name
            config = json.loads(file.read_bytes())
            if (older := file.with_name(MODELOPT_CONFIG)).exists():
                stated = json.loads(older.read_bytes()) | {"quant_method": "modelopt"}
                config["quantization_config"] = config.get("quantization_config") or stated
            return cls(name, commit, Shape.of(config), found_at=found_at)
        except (OSError, ValueError) as error:
            raise ConfigError(f"model: cannot use '{name}': {error}") from None


def _download_config(name: str, revision: str | None) -> Path:
    try:
        file = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
        with suppress(huggingface_hub.errors.EntryNotFoundError):
            huggingface_hub.hf_hub_download(name, MODELOPT_CONFIG, revision=file.parent.name)
        return file
    except Exception as error:  # the hub's client raises many unrelated types
        raise ValueError(
            f"no such folder, and the hub did not serve it ({describe(error)})"
        ) from error


def fetch(model: Model, *, weights: bool = True) -> Path:
    """A folder that transformers can load, downloaded or made if need be."""
    if model.loader:
        return model.loader(model.name)
    if model.revision is None:
        return Path(model.name)
    patterns = SMALL_FILES + ["*.safetensors"] * weights
    with huggingface_hub.utils.disable_progress_bars():  # drawn even when all is cached
        folder = huggingface_hub.snapshot_download(
            model.name, revision=model.revision, allow_patterns=patterns, ignore_patterns=COPIES
        )
    return Path(folder)
