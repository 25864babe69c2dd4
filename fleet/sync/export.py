"""Turn whatever a trainer publishes into exactly the manifest's tensors, or refuse it."""

import os
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fleet.errors import PublishRejected, describe
from fleet.profiles import PROFILES, Naming, Profile
from fleet.sync.adapter import is_factor
from fleet.sync.checklist import Checklist, is_plain_float, wire_dtype
from fleet.sync.checkpoint import NamedTensors, read_checkpoint, read_headers
from fleet.sync.digests import Digester, Digests
from fleet.sync.manifest import Manifest, lay_out, layer_order
from fleet.sync.modules import WRAPPERS, Adapted, tensors_of

Weights = torch.nn.Module | Mapping[str, torch.Tensor] | NamedTensors | str | os.PathLike[str]

PIECE_VALUES = 1 << 20  # cast, checked and hashed at once, however large the tensor


class Exporter:
    def __init__(self, folder: Path, profile: Profile = PROFILES["bf16"]) -> None:
        stored = dict(read_headers(folder))
        self._naming = profile.naming(folder, stored.keys()) or _default_naming(folder)
        self.manifest = lay_out(
            (name, str(wire).removeprefix("torch."), wire.itemsize, shape)
            for name, (shape, dtype) in stored.items()
            for wire in [torch.float32 if name in self._naming.fp32 else wire_dtype(dtype, shape)]
            if self._naming.is_weight(name) and name not in self._naming.tied
        )

    def export(
        self, weights: Weights, digests: Digests, manifest: Manifest | None = None
    ) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Stream the bytes in pieces, each with its offset, and fill `digests`.

        The set is whole only if this ends normally. An adapter needs a manifest that has it.
        """
        try:
            yield from self._export(weights, digests, manifest or self.manifest)
        except PublishRejected:
            raise
        except Exception as error:  # from the trainer's iterator, a file or a conversion
            raise PublishRejected(f"cannot read the weights: {describe(error)}") from error

    def _export(
        self, weights: Weights, digests: Digests, manifest: Manifest
    ) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        tied = self._naming.tied
        checklist = Checklist(manifest, tied)
        for name, tensor in self._as_stored(tensors_of(weights)):
            entry = checklist.tick(name, tuple(tensor.shape), tensor.dtype)
            offset, digester = entry.offset, Digester()
            for piece in tensor.reshape(-1).split(PIECE_VALUES):
                data = _bytes_of(name, piece.to(getattr(torch, entry.dtype)))
                digester.update(data.data)
                if name not in tied:
                    yield offset, data
                offset += len(data)
            digests[name] = digester.intdigest()
        checklist.finish()
        for alias, source in tied.items():
            if digests.pop(alias, digests[source]) != digests[source]:
                raise PublishRejected(f"{alias} differs from {source}, but the model ties them")

    def _as_stored(self, given: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """The base weights under the checkpoint's names, and an adapter's under their own."""
        if isinstance(given, str | os.PathLike):
            given = dict(read_checkpoint(Path(given).expanduser()))
        borrowed = not isinstance(given, dict | Adapted)  # others may refill their tensors
        for factors, run in groupby(_named_tensors(given), key=lambda item: is_factor(item[0])):
            if factors:
                yield from run
            else:
                stored = self._naming.to_checkpoint(run, borrowed=borrowed)
                yield from (item for item in stored if self._naming.is_weight(item[0]))


def _default_naming(folder: Path) -> Naming:
    from fleet.sync.naming import TransformersNaming  # slow to import

    return TransformersNaming(folder)


def _named_tensors(given: Any) -> Iterator[tuple[str, torch.Tensor]]:
    items = given
    if isinstance(given, Mapping):
        items = ((name, given[name]) for name in sorted(given, key=layer_order))
    for name, tensor in items:
        if not isinstance(tensor, torch.Tensor):
            raise PublishRejected(f"{name} is a {type(tensor).__name__}, not a tensor")
        if hasattr(tensor, "full_tensor"):
            raise PublishRejected(
                f"{name} is sharded: publish a module or a mapping, on every rank"
            )
        yield WRAPPERS.sub("", name), tensor.detach()


def _bytes_of(name: str, tensor: torch.Tensor) -> NDArray[np.uint8]:
    """Call it after the cast, which can overflow."""
    data = tensor.contiguous().view(torch.uint8).cpu().numpy()
    if not (_is_finite_bf16(data) if tensor.dtype == torch.bfloat16 else _is_finite(tensor)):
        raise PublishRejected(f"{name} holds non-finite values")
    return data


def _is_finite_bf16(data: NDArray[np.uint8]) -> bool:
    """As integers, which a CPU compares many times faster: the exponent is never all ones."""
    positive, negative = data.view(np.int16).max(initial=0), data.view(np.uint16).max(initial=0)
    return bool(positive < 0x7F80 and negative < 0xFF80)


def _is_finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    # The extremes carry any NaN or infinity, in one pass and without a mask the tensor's size.
    extremes = torch.aminmax(tensor if is_plain_float(tensor.dtype) else tensor.bfloat16())
    return bool(torch.stack(extremes).isfinite().all())
