"""Learns which part of each tensor a rank keeps and where it lands, by tracing vLLM's own loaders.

So no architecture needs code of ours. A layer is mapped if its loaders only copy boxes of the
checkpoint into its parameters. The tensors of any other layer go through vLLM's loaders whole.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn import Module

from fleet.engine import private
from fleet.engine.replay import Copy, Recording
from fleet.sync.manifest import volume
from fleet.sync.views import Tracer, aten, long_dims, storage_of, tensors_among

logger = logging.getLogger(__name__)

Headers = dict[str, tuple[tuple[int, ...], torch.dtype]]


def record(model: Module, headers: Headers, may_skip: Callable[[str], bool]) -> Recording:
    """`headers` has the checkpoint's tensors, in layer order. The model is left as it was."""
    with private.as_at_cold_start(model) as layers:
        recorder = Recorder(layers)
        try:
            with torch.no_grad(), recorder:
                stand_ins = ((name, recorder.stand_in(name, *headers[name])) for name in headers)
                model.load_weights(stand_ins)  # type: ignore[operator]
        except Exception:  # it may well take real tensors. If not, the first reload will say so
            logger.exception("this model's loader cannot be traced, so every tensor travels whole")
            return Recording({}, {name: shape for name, (shape, _) in headers.items()}, [], {})
        unread = headers.keys() - recorder.read - recorder.computed
        skipped = sorted(filter(may_skip, unread))
        sources = {layer: set(recorder.sources(layer)) for layer in recorder.copies}
        unmapped = recorder.unmapped(unread.difference(skipped))
    mapped = {
        layer: {name: sorted(some, key=lambda c: c.offset) for name, some in copies.items()}
        for layer in layers  # in an order that all ranks share, since conversions may communicate
        if (copies := recorder.copies.get(layer))
    }
    return Recording(mapped, {n: headers[n][0] for n in headers if n in unmapped}, skipped, sources)


class Recorder(Tracer):
    """Notes every write to the layers' tensors, and makes none."""

    def __init__(self, layers: dict[Module, dict[str, torch.Tensor]]) -> None:
        super().__init__()
        self.copies = defaultdict[Module, defaultdict[str, list[Copy]]](lambda: defaultdict(list))
        self.read: set[str] = set()
        self._layers = layers
        self._irregular: set[Module] = set()
        """Layers whose tensors were read, or written in another way than by a copy of a box."""
        self._targets: dict[Any, tuple[Module, str]] = {}
        for layer, tensors in layers.items():
            for name, tensor in tensors.items():
                self._targets.setdefault(storage_of(tensor), (layer, name))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        writes = op._schema.is_mutable and args and isinstance(args[0], torch.Tensor)
        inputs = list(tensors_among([*args[bool(writes) :], *(kwargs or {}).values()]))
        read = [] if op.is_view else [self._targets.get(storage_of(one)) for one in inputs]
        self._irregular.update(target[0] for target in read if target)  # it derives something
        if not writes:
            return super().__torch_dispatch__(op, types, args, kwargs)
        target = self._targets.get(storage_of(args[0]))
        if target and op is aten.copy_.default and self._record(*target, *args[:2]):
            return args[0]
        self.compute_on(args)
        clears = op is aten.zero_.default or (op is aten.fill_.Scalar and args[1] == 0)  # padding
        if target and not clears:
            self._irregular.add(target[0])
        if target or any(read) or any(tensor.is_meta for tensor in (args[0], *inputs)):
            return args[0]
        return op(*args, **kwargs or {})

    def unmapped(self, unread: set[str]) -> set[str]:
        """The tensors that must travel whole. It drops the copies of every layer that they reach.

        vLLM converts a layer once it has seen all of its values, so it must see all or none.
        """
        names = self.computed | unread
        for layer in self.copies:
            if not self._is_regular(layer, bool(unread)):
                names.update(self.sources(layer))
        while reached := [one for one in self.copies if not names.isdisjoint(self.sources(one))]:
            for layer in reached:
                names.update(self.sources(layer))
                del self.copies[layer]
        return names

    def _record(self, layer: Module, name: str, place: torch.Tensor, source: Any) -> bool:
        if not (isinstance(source, torch.Tensor) and (origin := self.source_of(source))):
            return False
        self.read.add(origin)
        if not place.numel():
            return True
        sizes, steps = long_dims(place)
        if not (view := self.view_of(source)) or sizes != long_dims(source)[0]:
            return False
        by_dim = dict(zip(view.dims, steps, strict=True))
        strides = tuple(by_dim.get(dim, 1) for dim in range(len(view.box)))
        offset = int(place.storage_offset()) - int(self._layers[layer][name].storage_offset())
        self.copies[layer][name].append(Copy(origin, view.box, offset, strides))
        return place.dtype == self._layers[layer][name].dtype

    def _is_regular(self, layer: Module, some_unread: bool) -> bool:
        """No place is written twice, and no parameter may be waiting for a tensor that we lost."""
        tensors, copies = self._layers[layer], self.copies[layer]
        if any(sum(volume(c.box) for c in copies[n]) > tensors[n].numel() for n in copies):
            return False
        own = (n for n, t in tensors.items() if self._targets[storage_of(t)] == (layer, n))
        waiting = (n for n in own if n not in copies and isinstance(tensors[n], torch.nn.Parameter))
        return layer not in self._irregular and not (some_unread and any(waiting))

    def sources(self, layer: Module) -> Iterable[str]:
        return (copy.name for copies in self.copies[layer].values() for copy in copies)
