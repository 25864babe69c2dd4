"""A checkpoint in which every tensor differs strongly from the original's."""

import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from fleet.sync.checklist import is_plain_float
from fleet.sync.digests import digest
from fleet.sync.kimi_k3 import PACKED, SCALE

NOISE = 0.3


def write_changed(original: Path, folder: Path) -> None:
    """A shard at a time."""
    for file in original.iterdir():
        if file.suffix == ".safetensors":
            with safe_open(file, framework="pt") as shard:
                tensors = {n: _changed(n, shard.get_tensor(n)) for n in shard.offset_keys()}
                save_file(tensors, folder / file.name, shard.metadata())
        elif file.is_file():
            shutil.copyfile(file, folder / file.name)


def _changed(name: str, tensor: torch.Tensor) -> torch.Tensor:
    # Seeded by the values, so that tied tensors stay equal.
    seed = digest(tensor.view(-1).view(torch.uint8).numpy())
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
    if is_plain_float(tensor.dtype):
        values = tensor.float()
        size = values.square().mean().sqrt().item() or 0.01  # a bias may be all zeros
        return values.add(noise, alpha=NOISE * size).to(tensor.dtype)
    rare = (noise > 1.5).to(tensor.dtype)
    if name.endswith(PACKED):
        return tensor ^ (rare * 0x88)  # the signs of two FP4 values
    if name.endswith(SCALE) and tensor.dtype == torch.uint8:
        return tensor - rare * (tensor > 0)  # halves a block
    return tensor
