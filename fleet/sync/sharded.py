"""Publish weights that are sharded over a trainer's ranks, as under FSDP2.

Every rank calls `publish`. Rank 0 leads: it has the others join it in gathering one tensor at a
time and in scoring the canary, and at the end tells them the outcome.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fleet.errors import FleetError, PublishRejected, describe
from fleet.sync.manifest import layer_order
from fleet.sync.modules import Adapted
from fleet.sync.reference import Scorer
from fleet.types import PublishReport

logger = logging.getLogger(__name__)


def is_sharded(weights: Any) -> bool:
    """Of what `tensors_of` gives. After a forward pass, parameters may be gathered ones."""
    tensors = weights.state if isinstance(weights, Adapted) else weights
    return isinstance(tensors, Mapping) and any(isinstance(t, DTensor) for t in tensors.values())


def publish_together(
    tensors: Mapping[str, Any],
    score: Scorer | None,
    publish: Callable[[Any, Scorer | None], PublishReport],
) -> PublishReport:
    """Each wait has the deadline of the trainer's process group."""
    if dist.get_rank():
        return _follow(tensors, score)

    def gathered() -> Iterator[tuple[str, torch.Tensor]]:
        for name in sorted(tensors, key=layer_order):
            _broadcast(("gather", name))  # first: joining adapters needs every rank too
            yield name, _whole(tensors[name])

    def score_together(*question: Any) -> list[list[float]]:
        assert score
        _broadcast(("score", question))
        return score(*question)

    try:
        report = publish(gathered(), score and score_together)
    except Exception as error:
        shared = error if isinstance(error, FleetError) else FleetError(describe(error))
        _broadcast(("raise", shared))
        raise
    _broadcast(("return", report))
    return report


def _follow(tensors: Mapping[str, Any], score: Scorer | None) -> PublishReport:
    while True:
        match _broadcast(None):
            case "gather", name:
                _whole(tensors[name])
            case "score", question if score:
                try:
                    score(*question)
                except PublishRejected as rejection:  # rank 0 decides
                    logger.warning("rank %d: %s", dist.get_rank(), rejection)
            case "raise", error:
                raise error
            case "return", PublishReport() as report:
                return report


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _broadcast(message: Any) -> Any:
    dist.broadcast_object_list(box := [message], src=0)
    return box[0]
