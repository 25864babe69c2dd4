"""The tensors that a worker's kernels read: that each load writes them, and that they then stay.

Those are the parameters, an adapter's slots, and whatever conversion derives from the weights. A
load of scrambled weights shows which tensors are derived, since it changes them and nothing else.
"""

import re
from collections.abc import Container, Iterable, Iterator

import numpy as np
import torch

from fleet.engine.audit.addresses import Place
from fleet.engine.audit.ledger import first_of
from fleet.sync.checksum import checksums

ADAPTER_SLOT = re.compile(r"lora_[ab]_stacked")
SCRATCH = re.compile(r"workspace|scratch|buf")  # which may hold anything, and be left as it is
POISONED = 4096  # values of each tensor, evenly spread. That is several in each of K3's experts
POISON = 0x5BD1E995_7F4A7C15  # for bytes and integers, which have no NaN
LEAST_COPY = 1024  # values. A smaller tensor that no load changes passes for a kernel's constant

Tensors = dict[Place, torch.Tensor]


class LiveWeights:
    """Each method that takes tensors wants all that the model can reach just then."""

    def __init__(self, model: torch.nn.Module, tensors: Tensors, caches: Iterable[torch.Tensor]):
        """`caches` are left out, since they are large and hold no weights."""
        self._caches = {cache.untyped_storage().data_ptr() for cache in caches}
        self._parameters = {
            (module, name)
            for module, layer in model.named_modules()
            for name, _ in layer.named_parameters(recurse=False)
        }
        self._derived: set[Place] = set()
        self._at_start = self._sums(tensors)
        self._cold: dict[Place, int] = {}
        self.commit(tensors)

    def before_scrambled_load(self, tensors: Tensors) -> None:
        """Only forward passes have run since the start, so what has changed is scratch memory."""
        self._cold = {p: s for p, s in self._sums(tensors).items() if s == self._at_start.get(p)}

    def after_scrambled_load(self, tensors: Tensors) -> Iterator[str]:
        """Learns what is derived. Finds copies of weights that were made once and never again."""
        now = self._sums(tensors)
        self._derived = {
            place for place, cold in self._cold.items() if now.get(place, cold) != cold
        }
        layers = {module for module, _ in self._derived}
        kept = (self._cold.keys() & now.keys()) - self._derived
        kept = {place for place in kept if not SCRATCH.search(place[1])}
        stale = [p for p in sorted(kept) if p[0] in layers and _looks_like_weights(tensors[p])]
        return first_of(list(map(name_of, stale)), "looks like weights, but no load writes it")

    def differences_from_cold(self) -> Iterator[str]:
        """After the checkpoint was loaded again."""
        wrong = [p for p, sum in self.sums.items() if p in self._derived and self._cold[p] != sum]
        return first_of(list(map(name_of, wrong)), "differs from what the cold start made of it")

    def poison(self, tensors: Tensors) -> None:
        """That a tensor changed would prove nothing: a step usually leaves a scale as it was."""
        samples = {place: _sample(tensors[place]) for place in self._derived & tensors.keys()}
        self._saved = {place: sample.clone() for place, sample in samples.items()}
        for sample in samples.values():
            sample.fill_(torch.nan if sample.is_floating_point() else POISON)

    def unwritten(self, tensors: Tensors, left_alone: Container[str] = ()) -> Iterator[str]:
        """Finds what the load has left poisoned. Layers that it left alone are restored."""
        for place in self._saved.keys() & tensors.keys():
            if place[0] in left_alone:
                sample = _sample(tensors[place])
                sample.copy_(self._saved[place].where(_is_poison(sample), sample))
        self._saved = {}
        places = sorted(self._derived & tensors.keys())
        left = [_is_poison(_sample(tensors[place])).any() for place in places]
        flags = torch.stack(left).tolist() if left else []  # one wait for the device
        names = [name_of(place) for place, flag in zip(places, flags, strict=True) if flag]
        return first_of(names, "was not written by the load, in whole or in part")

    def commit(self, tensors: Tensors) -> None:
        """Take the sums that every later check is held to."""
        watched = self._parameters | self._derived
        self._live = {p: t for p, t in tensors.items() if p in watched or ADAPTER_SLOT.search(p[1])}
        self._table = Table(self._live)
        self.sums = self._table.sums()

    def damage(self) -> Iterator[str]:
        wrong = [place for place, sum in self._table.sums().items() if sum != self.sums[place]]
        return first_of(list(map(name_of, wrong)), "has changed since it was loaded")

    def not_loaded(self, tensors: Tensors, left_alone: Container[str]) -> Tensors:
        """Those that a load does not write. Before any scrambled load, that may be all of them."""
        own = self._own(tensors).items()
        return {p: tensor for p, tensor in own if p not in self._derived or p[0] in left_alone}

    def summary(self) -> list[tuple[str, str, int]]:
        """Each tensor's name, layout and sum, to compare with those of a like replica."""
        return [
            (name_of(place), f"{tensor.dtype} {[*tensor.shape]}", self.sums[place])
            for place, tensor in self._live.items()
            if not ADAPTER_SLOT.search(place[1])  # their size depends on when the engine started
        ]

    def _sums(self, tensors: Tensors) -> dict[Place, int]:
        return Table(self._own(tensors)).sums()

    def _own(self, tensors: Tensors) -> Tensors:
        caches = self._caches
        return {p: t for p, t in tensors.items() if t.untyped_storage().data_ptr() not in caches}


class Table:
    """Sums many tensors in one launch. Memory that several of them share is read once."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        spans = np.array([(t.data_ptr(), span_of(t).nbytes) for t in tensors.values()], np.int64)
        self._spans, self._rows = np.unique(spans.reshape(-1, 2), axis=0, return_inverse=True)

    def sums(self) -> dict[Place, int]:
        device = next((tensor.device for tensor in self._tensors.values()), "cpu")
        found = checksums(self._spans[:, 0], self._spans[:, 1], 0, device)
        return dict(zip(self._tensors, found[self._rows.ravel()].tolist(), strict=True))


def span_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory, from its first value to its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1], [1])


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A view of some of its values, as floats that can be NaN or else as words of eight bytes."""
    if (flat := span_of(tensor)).numel() != tensor.numel():  # the gaps are not its own
        flat = tensor[(0,) * (tensor.ndim - 1)]
        if not (flat.is_floating_point() and flat.itemsize > 1) and not flat.is_contiguous():
            return flat[:0].long()
    if not (flat.is_floating_point() and flat.itemsize > 1):
        data = flat.view(torch.uint8)
        data = data[-int(data.storage_offset()) % 8 :]
        flat = data[: len(data) // 8 * 8].view(torch.int64)
    return flat[:: len(flat) // POISONED | 1]


def _is_poison(sample: torch.Tensor) -> torch.Tensor:
    return sample.isnan() if sample.is_floating_point() else sample == POISON


def _looks_like_weights(tensor: torch.Tensor) -> bool:
    """Unlike a table of indices, or a workspace of zeros."""
    if tensor.numel() < LEAST_COPY or not (tensor.is_floating_point() or tensor.itemsize == 1):
        return False
    return len(span_of(tensor).view(torch.uint8)[: 2 * LEAST_COPY].unique()) > 8


def name_of(place: Place) -> str:
    return ".".join(filter(None, place))
