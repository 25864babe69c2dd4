"""The trainer's workers, driven as one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import ray

from fleet import Fleet, FleetError, PublishReport
from fleet.cluster import placement
from fleet.cluster.actors import result_of
from fleet.errors import describe, masked
from fleet.plan import Plan
from fleet.recipes.grpo import Example
from fleet.recipes.ray_train import Call, start_workers
from fleet.recipes.worker import TrainerWorker
from fleet.runs import records


class TrainerGroup:
    def __init__(self, workers: list[Call], deadline: float) -> None:
        self._workers, self._deadline = workers, deadline
        self._loading = [worker("load") for worker in workers]  # while the engines start

    def attach(self, fleet: Fleet) -> None:
        self._log = records.log_path(fleet.run_dir, "trainer")
        self._wait(self._loading)
        if len(self._workers) > 1:
            self._everyone("join", *self._wait(self._workers[0]("listen")), self._deadline)
        self._everyone("attach", fleet)

    def update(self, examples: Sequence[Example]) -> dict[str, float]:
        return cast(dict[str, float], self._everyone("update", examples))

    def publish(self) -> PublishReport:
        return cast(PublishReport, self._everyone("publish"))

    def save(self, folder: Path, updates: int) -> None:
        self._everyone("save", folder, updates)

    def restore(self, folder: Path) -> int:
        return cast(int, self._everyone("restore", folder))

    def _everyone(self, *call: Any) -> Any:
        return self._wait([worker(*call) for worker in self._workers])[0]

    def _wait(self, references: Any) -> Any:
        try:
            return result_of(references, "the trainer", self._deadline)
        except FleetError:
            raise
        except Exception as error:
            failure = f"the trainer failed: {describe(error)}"
            try:
                self._log.write_text(masked(str(error.__cause__)))  # Ray's has the traceback
            except OSError as unwritten:
                raise FleetError(f"{failure}. Nor could it log: {unwritten.strerror}") from error
            raise FleetError(f"{failure}. See {self._log}") from error


@contextmanager
def start_trainer(plan: Plan) -> Iterator[TrainerGroup]:
    """One worker is a plain actor, which ends with its reservation."""
    assert plan.trainer
    needs = {"the trainer": [plan.trainer.resources] * plan.trainer.workers}
    with ExitStack() as stack:
        (room,) = stack.enter_context(placement.reserve(needs, placement.patience(plan))).values()
        placement.check_software(set(room[0].nodes))
        if len(room) == 1:
            actor = ray.remote(TrainerWorker).options(**room[0].options())
            worker: Any = actor.remote(plan.model, plan.config.train, 0, plan.trainer.budget)
            workers = [worker.call.remote]
        else:
            stack.close()  # Ray Train takes the room again, and would not say what is missing
            workers = stack.enter_context(start_workers(plan))
        yield TrainerGroup(workers, plan.config.timeouts.train)
