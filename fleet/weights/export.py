"""Turn whatever a trainer publishes into exactly the manifest's tensors, or refuse it."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from fleet.errors import PublishRejected, describe, suggest
from fleet.weights.checkpoint import read_checkpoint
from fleet.weights.manifest import Entry, lay_out, layer_order
from fleet.weights.naming import NamedTensors, Naming

Weights = torch.nn.Module | Mapping[str, torch.Tensor] | NamedTensors | str | os.PathLike[str]

# What DDP, torch.compile and activation checkpointing add to names.
WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_checkpoint_wrapped_module)\.")


class Exporter:
    def __init__(self, folder: Path) -> None:
        stored = dict(read_checkpoint(folder))
        self._naming = Naming(folder, stored)
        self.manifest = lay_out(
            (name, str(dtype).removeprefix("torch."), dtype.itemsize, tuple(tensor.shape))
            for name, tensor in stored.items()
            for dtype in [_wire_dtype(tensor.dtype)]
            if self._naming.is_weight(name) and name not in self._naming.tied
        )

    def export(self, weights: Weights) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Stream each tensor's offset and bytes. The set is whole only if this ends normally."""
        try:
            yield from self._export(weights)
        except PublishRejected:
            raise
        except Exception as error:  # from the trainer's iterator, a file or a conversion
            raise PublishRejected(f"cannot read the weights: {describe(error)}") from error

    def _export(self, weights: Weights) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        tied = self._naming.tied
        seen: set[str] = set()
        digests: dict[str, int] = {}
        for name, tensor in self._naming.to_checkpoint(_named_tensors(weights)):
            if not self._naming.is_weight(name):
                continue
            if name in seen:
                raise PublishRejected(f"{name} was sent twice")
            seen.add(name)
            if (entry := self.manifest.get(tied.get(name, name))) is None:
                raise PublishRejected(f"the model has no {name}.{suggest(name, self.manifest)}")
            data = _conform(name, tensor, entry)
            if name in tied or name in tied.values():
                digests[name] = xxhash.xxh3_64_intdigest(data.data)
            if name not in tied:
                yield entry.offset, data
        if missing := [name for name in self.manifest if name not in seen]:
            raise PublishRejected(
                f"{len(missing)} of {len(self.manifest)} tensors are missing: "
                + ", ".join(missing[:3] + ["..."] * (len(missing) > 3))
            )
        for alias, source in tied.items():
            if alias in digests and digests[alias] != digests[source]:
                raise PublishRejected(f"{alias} differs from {source}, but the model ties them")


def _wire_dtype(stored: torch.dtype) -> torch.dtype:
    """Engines run in BF16, whose range FP16 lacks. FP32 stays: some kernels keep it."""
    return torch.bfloat16 if stored == torch.float16 else stored


def _named_tensors(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    items: Any = weights
    if isinstance(items, str | os.PathLike):
        items = dict(read_checkpoint(Path(items).expanduser()))
    elif isinstance(items, torch.nn.Module):
        items = items.state_dict()
    if isinstance(items, Mapping):
        items = sorted(items.items(), key=lambda item: layer_order(item[0]))
    for name, tensor in items:
        if not isinstance(tensor, torch.Tensor):
            raise PublishRejected(f"{name} is a {type(tensor).__name__}, not a tensor")
        yield WRAPPERS.sub("", name), tensor.detach()


def _conform(name: str, tensor: torch.Tensor, entry: Entry) -> NDArray[np.uint8]:
    if tuple(tensor.shape) != entry.shape:
        raise PublishRejected(f"{name} has shape {list(tensor.shape)}, not {list(entry.shape)}")
    dtype: torch.dtype = getattr(torch, entry.dtype)
    if tensor.dtype != dtype and not (_is_plain_float(tensor.dtype) and _is_plain_float(dtype)):
        raise PublishRejected(f"{name} has dtype {tensor.dtype}, not {dtype}")
    tensor = tensor.to(dtype).contiguous()  # before the check, since a cast can overflow
    if not _is_finite(tensor):
        raise PublishRejected(f"{name} holds non-finite values")
    return tensor.reshape(-1).view(torch.uint8).cpu().numpy()


def _is_plain_float(dtype: torch.dtype) -> bool:
    """FP8 values mean nothing without their scales, so they are never cast."""
    return dtype.is_floating_point and dtype.itemsize > 1


def _is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    # The extremes carry any NaN or infinity, in one pass and without a mask the tensor's size.
    extremes = torch.aminmax(tensor if _is_plain_float(tensor.dtype) else tensor.bfloat16())
    return bool(torch.stack(extremes).isfinite().all())
