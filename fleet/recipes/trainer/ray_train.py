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
from ray.actor import ActorProxy

from fleet import FleetError
from fleet.errors import describe
from fleet.plan import Plan
from fleet.recipes.trainer.worker import TrainerWorker

Call = Callable[[TrainerWorker], object]
Submit = Callable[[Call], "ray.ObjectRef[Any]"]
"""Sends a call to one worker."""

STOP_SECONDS = 30
POLL_SECONDS = 10


class CallQueue:
    """Ray Train gives out no handles to its workers, so each fetches its calls from this actor."""

    def __init__(self) -> None:
        self._calls: defaultdict[int, asyncio.Queue[list[Call] | None]] = defaultdict(asyncio.Queue)
        self._replies: defaultdict[int, asyncio.Queue[object]] = defaultdict(asyncio.Queue)
        self._ended: str | None = None

    @ray.method
    async def submit(self, rank: int, call: Call) -> object:
        """Each rank takes one call at a time. The caller enforces the deadline."""
        self._calls[rank].put_nowait([call])
        result = FleetError(self._ended) if self._ended else await self._replies[rank].get()
        if isinstance(result, Exception):
            raise result
        return result

    @ray.method
    async def fetch(self, rank: int) -> list[Call] | None:
        """Empty if there is no call yet, and None once the run is over."""
        try:
            return await asyncio.wait_for(self._calls[rank].get(), POLL_SECONDS)
        except TimeoutError:
            return None if self._ended else []

    @ray.method
    async def reply(self, rank: int, result: object) -> None:
        self._replies[rank].put_nowait(result)

    @ray.method
    async def end(self, reason: str) -> None:
        self._ended = reason
        for rank, calls in self._calls.items():
            calls.put_nowait(None)
            self._replies[rank].put_nowait(FleetError(reason))


def _serve(plan: Plan, queue: ActorProxy[CallQueue]) -> None:
    """A FleetError goes back to the caller. Any other ends the run, and Ray Train reports it."""
    import ray.train

    assert plan.config.train
    rank = ray.train.get_context().get_world_rank()
    worker = TrainerWorker(plan.model, plan.config.train, rank)
    while (calls := ray.get(queue.fetch.remote(rank), timeout=6 * POLL_SECONDS)) is not None:
        for call in calls:
            try:
                result = call(worker)
            except FleetError as error:
                result = error
            queue.reply.remote(rank, result)


@contextmanager
def start_workers(plan: Plan) -> Iterator[list[Submit]]:
    """The workers meet through `listen` and `join`: Ray Train's rendezvous binds every address."""
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    assert plan.trainer
    workers, resources = plan.trainer.workers, plan.trainer.resources
    queue = ray.remote(CallQueue).options(num_cpus=0, max_concurrency=4 * workers).remote()

    def fit(storage: str) -> None:
        try:
            DataParallelTrainer(
                lambda: _serve(plan, queue),
                scaling_config=ScalingConfig(
                    num_workers=workers, use_gpu="GPU" in resources, resources_per_worker=resources
                ),
                run_config=RunConfig(  # type: ignore[arg-type]
                    storage_path=storage, failure_config=FailureConfig(controller_failure_limit=0)
                ),
            ).fit()
        except Exception as error:
            cause = next(iter(getattr(error, "worker_failures", {}).values()), error)
            queue.end.remote(f"the trainer failed: {describe(cause)}")

    with TemporaryDirectory(prefix="fleet-train-") as storage:  # checkpoints go to the run's folder
        running = threading.Thread(target=fit, args=[storage], daemon=True)
        running.start()
        try:
            yield [partial(queue.submit.remote, rank) for rank in range(workers)]
        finally:
            queue.end.remote("the trainer was stopped")
            running.join(STOP_SECONDS)
