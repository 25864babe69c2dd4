"""Read a safetensors checkpoint directory."""

import json
from collections.abc import Container, Iterable, Iterator
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load

NamedTensors = Iterable[tuple[str, torch.Tensor]]


def read_headers(folder: Path) -> Iterator[tuple[str, tuple[tuple[int, ...], torch.dtype]]]:
    """Each tensor's shape and dtype."""
    for file in shards(folder):
        with safe_open(file, framework="numpy") as shard:  # for torch it would reserve the file
            for name in shard.offset_keys():
                header = shard.get_slice(name)
                yield name, (tuple(header.get_shape()), _dtype(header.get_dtype()))


@cache
def _dtype(name: str) -> torch.dtype:
    """safetensors keeps its table private, so it is given an empty tensor of that type to load."""
    header = json.dumps({"x": {"dtype": name, "shape": [0], "data_offsets": [0, 0]}}).encode()
    return load(len(header).to_bytes(8, "little") + header)["x"].dtype


def read_checkpoint(
    folder: Path, names: Container[str] | None = None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Its tensors, or those that are named, memory-mapped."""
    for file in shards(folder):
        with safe_open(file, framework="pt") as shard:
            for name in shard.offset_keys():
                if names is None or name in names:
                    yield name, shard.get_tensor(name)


def shards(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():  # other files beside it may hold another copy of the model
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    if not (files := sorted(folder.glob("*.safetensors"))):
        raise FileNotFoundError(f"{folder} is not a folder that holds .safetensors files")
    return files
