"""The trainer's actors, driven as one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import ray

from fleet import Fleet, FleetError, PublishReport
from fleet.control import placement
from fleet.control.calls import result_of
from fleet.errors import describe
from fleet.plan import Plan
from fleet.runs import records
from fleet.train.grpo import Example
from fleet.train.worker import TrainerWorker


class TrainerGroup:
    def __init__(self, workers: list[Any], deadline: float) -> None:
        self._workers, self._deadline = workers, deadline
        self._loading = [worker.load.remote() for worker in workers]  # while the engines start

    def attach(self, fleet: Fleet) -> None:
        self._log = records.log_path(fleet.run_dir, "trainer")
        self._wait(self._loading)
        if len(self._workers) > 1:
            address = self._wait(self._workers[0].listen.remote())
            self._wait([worker.join.remote(*address, self._deadline) for worker in self._workers])
        self._wait(self._workers[0].attach.remote(fleet))

    def update(self, examples: Sequence[Example]) -> dict[str, float]:
        tokens = sum(len(example.rollout.token_ids) for example in examples)
        size = len(self._workers)
        shares = [
            w.update.remote(examples[rank::size], tokens) for rank, w in enumerate(self._workers)
        ]
        return cast(dict[str, float], self._wait(shares)[0])

    def publish(self) -> PublishReport:
        return cast(PublishReport, self._wait(self._workers[0].publish.remote()))

    def save(self, folder: Path, updates: int) -> None:
        self._wait(self._workers[0].save.remote(folder, updates))

    def restore(self, folder: Path) -> int:
        return cast(int, self._wait([worker.restore.remote(folder) for worker in self._workers])[0])

    def _wait(self, references: Any) -> Any:
        try:
            return result_of(references, "the trainer", self._deadline)
        except FleetError:
            raise
        except Exception as error:
            failure = f"the trainer failed: {describe(error)}"
            try:
                self._log.write_text(str(error.__cause__))  # Ray's wrapper has the traceback
            except OSError as unwritten:
                raise FleetError(f"{failure}. Nor could it log: {unwritten.strerror}") from error
            raise FleetError(f"{failure}. See {self._log}") from error


@contextmanager
def start_trainer(plan: Plan) -> Iterator[TrainerGroup]:
    assert plan.trainer
    needs = {"the trainer": [plan.trainer.resources] * plan.trainer.workers}
    with placement.reserve(needs, placement.patience(plan)) as groups:  # its end ends them
        (reservations,) = groups.values()
        placement.check_software({reservation.node for reservation in reservations})
        actor = ray.remote(TrainerWorker)
        workers = [
            actor.options(**reservation.options()).remote(plan.model, plan.config.train, rank)
            for rank, reservation in enumerate(reservations)
        ]
        yield TrainerGroup(workers, plan.config.timeouts.train)
