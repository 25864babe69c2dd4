"""Several trainer workers, as a Ray Train run that does what the loop on the driver tells it."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import ray

from fleet import FleetError
from fleet.errors import describe
from fleet.plan import Plan
from fleet.recipes.worker import TrainerWorker

Call = Callable[..., Any]
"""Takes a TrainerWorker's method, by name, and its arguments. Returns a Ray reference."""

STOP_SECONDS = 30
POLL_SECONDS = 10


class Switchboard:
    """Nothing can call a Ray Train worker, so each fetches its calls from this actor."""

    def __init__(self) -> None:
        self._calls: defaultdict[int, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._replies: defaultdict[int, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        self._ended: str | None = None

    async def call(self, rank: int, *call: Any) -> Any:
        """One at a time for each rank. The caller has the deadline."""
        self._calls[rank].put_nowait(call)
        result = FleetError(self._ended) if self._ended else await self._replies[rank].get()
        if isinstance(result, Exception):
            raise result
        return result

    async def fetch(self, rank: int) -> Any:
        """None once the run is over, and () if there is nothing yet."""
        try:
            return await asyncio.wait_for(self._calls[rank].get(), POLL_SECONDS)
        except TimeoutError:
            return None if self._ended else ()

    async def reply(self, rank: int, result: Any) -> None:
        self._replies[rank].put_nowait(result)

    async def end(self, reason: str) -> None:
        self._ended = reason
        for rank, calls in self._calls.items():
            calls.put_nowait(None)
            self._replies[rank].put_nowait(FleetError(reason))


def _serve(plan: Plan, switchboard: Any) -> None:
    """A FleetError is the caller's to handle. Any other ends the run, with Ray Train's account."""
    import ray.train

    assert plan.config.train
    rank = ray.train.get_context().get_world_rank()
    worker = TrainerWorker(plan.model, plan.config.train, rank)
    while (call := ray.get(switchboard.fetch.remote(rank), timeout=6 * POLL_SECONDS)) is not None:
        if call:
            try:
                result = worker.call(*call)
            except FleetError as error:
                result = error
            switchboard.reply.remote(rank, result)


@contextmanager
def start_workers(plan: Plan) -> Iterator[list[Call]]:
    """They meet through `listen` and `join`: Ray Train's own rendezvous binds every interface."""
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    assert plan.trainer
    workers, resources = plan.trainer.workers, plan.trainer.resources
    switchboard: Any = (
        ray.remote(Switchboard).options(num_cpus=0, max_concurrency=4 * workers).remote()
    )

    def fit(storage: str) -> None:
        try:
            DataParallelTrainer(
                lambda: _serve(plan, switchboard),
                scaling_config=ScalingConfig(
                    num_workers=workers, use_gpu="GPU" in resources, resources_per_worker=resources
                ),
                run_config=RunConfig(  # type: ignore[arg-type]
                    storage_path=storage, failure_config=FailureConfig(controller_failure_limit=0)
                ),
            ).fit()
        except Exception as error:
            cause = next(iter(getattr(error, "worker_failures", {}).values()), error)
            switchboard.end.remote(f"the trainer failed: {describe(cause)}")

    with TemporaryDirectory(prefix="fleet-train-") as storage:  # checkpoints go to the run's folder
        running = threading.Thread(target=fit, args=[storage], daemon=True)
        running.start()
        try:
            yield [partial(switchboard.call.remote, rank) for rank in range(workers)]
        finally:
            switchboard.end.remote("the trainer was stopped")
            running.join(STOP_SECONDS)
