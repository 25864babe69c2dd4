"""Bring a model's files to this node."""

from pathlib import Path

import huggingface_hub

from fleet import miniature
from fleet.model import Model

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py"]


def fetch(model: Model, *, weights: bool = True) -> Path:
    """A folder that transformers can load, downloaded or made if need be."""
    if model.shape.model_type == miniature.MODEL_TYPE:
        from fleet.miniature import checkpoint  # imports torch, and registers the twin

        if model.name == miniature.NAME:
            return checkpoint.cached()
    if model.revision is None:
        return Path(model.name)
    patterns = SMALL_FILES + ["*.safetensors"] * weights
    with huggingface_hub.utils.disable_progress_bars():  # drawn even when all is cached
        folder = huggingface_hub.snapshot_download(
            model.name, revision=model.revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
    return Path(folder)
