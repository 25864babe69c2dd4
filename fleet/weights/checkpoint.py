"""Read a safetensors checkpoint directory."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open


def read_checkpoint(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Its tensors, memory-mapped: looking at a shape reads no weights."""
    for file in _shards(folder):
        with safe_open(file, framework="pt") as shard:
            for name in shard.offset_keys():
                yield name, shard.get_tensor(name)


def _shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():  # other files beside it may hold another copy of the model
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise FileNotFoundError(f"{folder} is not a folder that holds .safetensors files")
    return files
