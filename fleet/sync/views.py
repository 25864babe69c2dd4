"""Learns which part of a tensor some code takes, by running that code on stand-ins without data.

The trainer traces transformers' conversions with it, and each engine rank traces vLLM's loaders.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from fleet.sync.manifest import Box, whole

aten = torch.ops.aten
WIDENINGS = {(torch.bfloat16, torch.float32), (torch.float16, torch.float32)}


class View(NamedTuple):
    """A tensor whose values are a box of a stand-in's, though maybe transposed."""

    name: str
    box: Box
    dims: tuple[int, ...]
    """For each of its dimensions that is longer than 1, the stand-in's."""


class Tracer(TorchDispatchMode):
    """Follows stand-ins through views and plain copies. Any other use counts as computing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.computed: set[str] = set()
        self._bases: dict[StorageWeakRef, tuple[View, tuple[int, ...], tuple[int, ...]]] = {}

    def stand_in(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        dims = tuple(dim for dim, size in enumerate(shape) if size != 1)
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        return self._track(tensor, View(name, whole(shape), dims))

    def view_of(self, tensor: torch.Tensor) -> View | None:
        """None unless it is a box of a stand-in. If it only comes from one, that is computed."""
        if not (found := self._bases.get(storage_of(tensor))):
            return None
        base, sizes, strides = found
        box, dims, offset = list(base.box), [], int(tensor.storage_offset())
        lengths = dict.fromkeys(range(len(sizes)), 1)
        for size, stride in zip(*long_dims(tensor), strict=True):
            if stride not in strides or lengths[dim := strides.index(stride)] != 1:
                self.computed.add(base.name)
                return None
            lengths[dim] = size
            dims.append(base.dims[dim])
        for dim in sorted(lengths, key=strides.__getitem__, reverse=True):
            start, offset = divmod(offset, strides[dim])
            if start + lengths[dim] > sizes[dim]:
                self.computed.add(base.name)
                return None
            start += base.box[base.dims[dim]][0]
            box[base.dims[dim]] = start, start + lengths[dim]
        return View(base.name, tuple(box), tuple(dims))

    def source_of(self, tensor: torch.Tensor) -> str | None:
        found = self._bases.get(storage_of(tensor))
        return found[0].name if found else None

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view and op is not aten.view.dtype:
            return op(*args, **kwargs)
        if op in (aten.clone.default, aten._to_copy.default) and self.source_of(args[0]):
            dtype = kwargs.get("dtype") or args[0].dtype
            copy = torch.empty(args[0].shape, dtype=dtype, device="meta")
            exact = dtype == args[0].dtype or (args[0].dtype, dtype) in WIDENINGS
            if exact and copy.numel() and (view := self.view_of(args[0])):
                return self._track(copy, view)
            self.compute_on(args)
            return copy
        self.compute_on([*args, *kwargs.values()])
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            return 1  # in place of a value, as for a scale that a loader reads into Python
        return op(*args, **kwargs)

    def compute_on(self, arguments: Sequence[Any]) -> None:
        self.computed.update(filter(None, map(self.source_of, tensors_among(arguments))))

    def _track(self, tensor: torch.Tensor, view: View) -> torch.Tensor:
        self._bases[storage_of(tensor)] = view, *long_dims(tensor)
        return tensor


def long_dims(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The sizes and the strides of the dimensions that are longer than 1."""
    long = [dim for dim in zip(tensor.shape, tensor.stride(), strict=True) if dim[0] != 1]
    return tuple(size for size, _ in long), tuple(stride for _, stride in long)


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """The weak reference stops a later storage from taking this one's identity."""
    return StorageWeakRef(tensor.untyped_storage())


def tensors_among(arguments: Sequence[Any]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from tensors_among(argument)
