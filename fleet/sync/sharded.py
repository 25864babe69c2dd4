"""Export weights that are sharded over a trainer's ranks as DTensors, as under FSDP2.

Each rank exports only what it holds. Most conversions to the checkpoint's names merely rename,
split and transpose, so tracing them once tells a rank which part of which tensor that is. Only a
tensor that a conversion computes on is gathered.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.tensor import DTensor

from fleet.sync.export import Exporter, Part, named_tensors
from fleet.sync.manifest import Box, Manifest, layer_of, overlap, shape_of, volume, whole, within
from fleet.sync.modules import Adapted
from fleet.sync.views import Tracer, View


def is_sharded(weights: Any) -> bool:
    """Of what `tensors_of` gives. After a forward pass, parameters may be gathered ones."""
    tensors = weights.state if isinstance(weights, Adapted) else weights
    return isinstance(tensors, Mapping) and any(isinstance(t, DTensor) for t in tensors.values())


class Shard(NamedTuple):
    """What this rank holds of one of the trainer's tensors."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    held: Box | None
    """None if the tensor's placements are not boxes, so that it has to be gathered."""
    own: Box | None
    """The part that this rank sends, if any. Ranks that hold the same values divide them."""


class Cut(NamedTuple):
    """How to take one part of a checkpoint's tensor from this rank's shard."""

    name: str
    shape: tuple[int, ...]
    box: Box
    source: str
    slices: tuple[slice, ...]
    order: tuple[int, ...]


class ShardedExporter:
    """Every rank makes the same calls: `prepare`, and then `export`, whose iterator it exhausts."""

    def __init__(self, exporter: Exporter) -> None:
        self.gathered: list[str] = []
        """The trainer's names of the tensors that have to be gathered."""
        self._exporter, self._signature = exporter, 0
        self._cuts: list[Cut] = []
        self._lacking: list[str] = []
        """This rank's part of the tensors that come from the checkpoint."""

    def prepare(self, tensors: Mapping[str, torch.Tensor], manifest: Manifest) -> int:
        """Checks the names and shapes. Returns a number that changes if this rank's parts do."""
        shards = {name: _shard_of(t) for name, t in named_tensors(tensors, sharded=True)}
        if (signature := xxhash.xxh3_64_intdigest(repr(shards).encode())) != self._signature:
            self._plan(shards, manifest)
            self._signature = signature
        return signature

    def export(self, tensors: Mapping[str, torch.Tensor]) -> "Exported":
        named = dict(named_tensors(tensors, sharded=True))
        return Exported(self._exporter, self._gather(named), self._own_parts(named), self._lacking)

    def _plan(self, shards: dict[str, Shard], manifest: Manifest) -> None:
        with Tracer() as tracer:
            stand_ins = [(n, tracer.stand_in(n, s.shape, s.dtype)) for n, s in shards.items()]
            outputs = list(self._exporter.renamed(stand_ins, borrowed=False))
        lacking = self._exporter.ticked(outputs, manifest).finish()
        self._lacking = lacking[dist.get_rank() :: dist.get_world_size()]
        views = [tracer.view_of(tensor) if tensor.numel() else None for _, tensor in outputs]
        gathered = tracer.computed | {name for name, shard in shards.items() if shard.held is None}
        self.gathered = [name for name in shards if name in gathered]
        cuts = (
            _cut(name, tuple(tensor.shape), view, shards[view.name])
            for (name, tensor), view in zip(outputs, views, strict=True)
            if view and view.name not in gathered
        )
        self._cuts = list(filter(None, cuts))

    def _own_parts(self, named: dict[str, torch.Tensor]) -> Iterator[Part]:
        for name, shape, box, source, slices, order in self._cuts:
            local = tensor.to_local() if isinstance(tensor := named[source], DTensor) else tensor
            yield Part(name, shape, box, local[slices].permute(order).reshape(shape_of(box)))

    def _gather(self, named: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
        """A layer at a time, which the ranks take turns to send."""
        for turn, (_, names) in enumerate(groupby(self.gathered, layer_of)):
            layer = {n: t.full_tensor() if isinstance(t := named[n], DTensor) else t for n in names}
            if turn % dist.get_world_size() == dist.get_rank():
                yield layer


class Exported:
    """A rank's parts. If it stops early, leaving the block joins the others' last gathers."""

    def __init__(
        self,
        exporter: Exporter,
        layers: Iterator[dict[str, torch.Tensor]],
        own: Iterator[Part],
        lacking: list[str],
    ) -> None:
        self._exporter, self._layers, self._own, self._lacking = exporter, layers, own, lacking

    def __enter__(self) -> Iterator[Part]:
        exporter = self._exporter
        parts = chain(exporter.packed(self._parts()), exporter.from_checkpoint(self._lacking))
        return exporter.untied(parts, borrowed=False)

    def __exit__(self, *_: object) -> None:
        for _layer in self._layers:
            pass

    def _parts(self) -> Iterator[Part]:
        for layer in self._layers:
            renamed = self._exporter.renamed(layer.items(), borrowed=False)
            yield from (Part.all_of(*item) for item in renamed)
        yield from self._own


def _shard_of(tensor: torch.Tensor) -> Shard:
    shape, everything = tuple(tensor.shape), whole(tensor.shape)
    if not isinstance(tensor, DTensor):
        return Shard(shape, tensor.dtype, everything, None if dist.get_rank() else everything)
    mesh, placements = tensor.device_mesh, tensor.placements
    if not _is_one_box(tensor):
        return Shard(shape, tensor.dtype, None, None)
    if 0 not in mesh.mesh:  # rank 0's mesh has all of it too
        return Shard(shape, tensor.dtype, everything, None)
    (chunk,) = tensor.__create_chunk_list__()  # as it tells torch's distributed checkpoints
    held = tuple((at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
    copy, copies = 0, 1
    for dim, placement in enumerate(placements):
        if placement.is_replicate():
            copy, copies = copy * mesh.size(dim) + mesh.get_local_rank(dim), copies * mesh.size(dim)
    if not held:
        return Shard(shape, tensor.dtype, held, None if copy else held)
    start, stop = held[0]
    first, last = (start + (stop - start) * index // copies for index in (copy, copy + 1))
    return Shard(shape, tensor.dtype, held, ((first, last), *held[1:]))


def _is_one_box(tensor: DTensor) -> bool:
    """A strided shard is one only if later shards part its strides, as under FSDP2 with TP."""
    placements: Any = tensor.placements
    for index, placement in enumerate(placements):
        if placement.is_partial():
            return False
        if (strides := getattr(placement, "split_factor", 1)) > 1:
            later = range(index + 1, len(placements))
            same = (i for i in later if getattr(placements[i], "dim", None) == placement.dim)
            if strides != math.prod(map(tensor.device_mesh.size, same)):
                return False
    return True


def _cut(name: str, shape: tuple[int, ...], view: View, shard: Shard) -> Cut | None:
    if shard.own is None or shard.held is None or not volume(part := overlap(view.box, shard.own)):
        return None
    sides = (within(part, view.box)[dim] for dim in view.dims)
    box = tuple((0, 1) if size == 1 else ((side := next(sides)).start, side.stop) for size in shape)
    order = (*view.dims, *(dim for dim in range(len(part)) if dim not in view.dims))
    return Cut(name, shape, box, view.name, within(part, shard.held), order)
