"""The processes that publish together: all ranks of a sharded trainer, or else only the caller.

Each wait has the deadline of the trainer's process group. An error on one rank is raised on all.
"""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from fleet.errors import FleetError, PublishRejected, describe
from fleet.sync.checksum import Sums
from fleet.sync.reference import Scorer

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Ranks:
    def __init__(self, *, sharded: bool) -> None:
        self.rank, self.count = (dist.get_rank(), dist.get_world_size()) if sharded else (0, 1)

    def each(self, work: Callable[[], T]) -> T:
        """Every rank does the work, and keeps its own result."""
        try:
            result = work()
        except Exception as error:
            self.gather(_shareable(error))
            raise
        if failure := next(filter(None, self.gather(None)), None):
            raise failure
        return result

    def gather(self, value: Any) -> list[Any]:
        """Every rank's."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value)
        return values

    def first(self, work: Callable[[Scorer | None], T], score: Scorer | None = None) -> T:
        """Rank 0 does the work, and all get its result. The others join it whenever it scores."""
        if self.count == 1:
            return work(score)
        if self.rank:
            return _follow(score)  # type: ignore[no-any-return]

        def score_together(*question: Any) -> list[list[float]]:
            assert score
            _broadcast(("score", question))
            return score(*question)

        try:
            result = work(score and score_together)
        except Exception as error:
            _broadcast(("raise", _shareable(error)))
            raise
        _broadcast(("return", result))
        return result

    def add_up(self, table: Sums) -> None:
        """In place, and modulo 2^64."""
        if self.count > 1:
            local = torch.from_numpy(table.view(np.int64))
            total = local if "gloo" in dist.get_backend_config() else local.cuda()
            dist.all_reduce(total)
            local.copy_(total)


def _follow(score: Scorer | None) -> Any:
    while True:
        match _broadcast(None):
            case "score", question if score:
                try:
                    score(*question)
                except PublishRejected as rejection:  # rank 0 decides
                    logger.warning("rank %d: %s", dist.get_rank(), rejection)
            case "raise", error:
                raise error
            case "return", result:
                return result


def _shareable(error: Exception) -> FleetError:
    return error if isinstance(error, FleetError) else FleetError(describe(error))


def _broadcast(message: Any) -> Any:
    dist.broadcast_object_list(box := [message], src=0)
    return box[0]
