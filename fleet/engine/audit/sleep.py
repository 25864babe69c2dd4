"""What a sleeping worker keeps in host memory: every tensor that no load would write again.

vLLM's own sleep keeps no parameter, and in 0.32 nothing but registered buffers. A kernel's
constants, or a parameter that no load carries, would wake up as whatever the GPU then held.
"""

from collections.abc import Iterable, Iterator

import torch

from fleet.engine.audit.ledger import first_of
from fleet.engine.audit.weights import Table, Tensors, name_of, span_of


class KeptTensors:
    def __init__(self, tensors: Tensors) -> None:
        self._sums = Table(tensors).sums()
        spans = {(span.data_ptr(), len(span)): span for span in map(_bytes, tensors.values())}
        self._copies = [(span, span.to("cpu", copy=True)) for span in spans.values()]

    def restore(self) -> None:
        for span, copy in self._copies:
            span.copy_(copy)

    def lost(self, tensors: Tensors) -> Iterator[str]:
        """Of those that the model can reach after waking."""
        now = Table({p: tensor for p, tensor in tensors.items() if p in self._sums}).sums()
        wrong = [name_of(place) for place, sum in self._sums.items() if now.get(place) != sum]
        return first_of(wrong, "is not what it was before the engine slept")


def discard(tensors: Iterable[torch.Tensor]) -> None:
    """What sleeping does on a GPU, for a CPU, where vLLM does nothing. Every float becomes NaN."""
    for tensor in tensors:
        _bytes(tensor).fill_(0xFF)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return span_of(tensor).view(torch.uint8)
