"""The trainer's workers, driven as one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import ray

from fleet import Fleet, FleetError, PublishReport
from fleet.cluster import placement
from fleet.cluster.actors import waiting_for
from fleet.errors import describe, masked
from fleet.plan import Plan
from fleet.recipes.algorithm import Example
from fleet.recipes.trainer.ray_train import Submit, start_workers
from fleet.recipes.trainer.worker import TrainerWorker
from fleet.runs import records

P = ParamSpec("P")
T = TypeVar("T")


class TrainerGroup:
    def __init__(self, workers: list[Submit], deadline: float) -> None:
        self._workers, self._deadline = workers, deadline
        self._loading = [
            submit(TrainerWorker.load) for submit in workers
        ]  # while the engines start

    def attach(self, fleet: Fleet) -> None:
        self._log = records.log_path(fleet.run_dir, "trainer")
        self._wait(self._loading)
        if len(self._workers) > 1:
            host, port = self._wait([self._workers[0](TrainerWorker.listen)])[0]
            self._on_all(TrainerWorker.join, host, port, self._deadline)
        self._on_all(TrainerWorker.attach, fleet)

    def update(self, examples: Sequence[Example]) -> dict[str, float]:
        return self._on_all(TrainerWorker.update, examples)

    def publish(self) -> PublishReport:
        return self._on_all(TrainerWorker.publish)

    def save(self, folder: Path, updates: int) -> None:
        self._on_all(TrainerWorker.save, folder, updates)

    def restore(self, folder: Path) -> int:
        return self._on_all(TrainerWorker.restore, folder)

    def _on_all(
        self, method: Callable[Concatenate[TrainerWorker, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call a method of every worker, and return the first worker's result."""

        def call(worker: TrainerWorker) -> T:
            return method(worker, *args, **kwargs)

        return cast(T, self._wait([submit(call) for submit in self._workers])[0])

    def _wait(self, references: "list[ray.ObjectRef[Any]]") -> Any:
        try:
            with waiting_for("the trainer", self._deadline):
                return ray.get(references, timeout=self._deadline)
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
    """A single worker is a plain actor, which ends with its reservation. Several use Ray Train."""
    assert plan.trainer
    needs = {"the trainer": [plan.trainer.resources] * plan.trainer.workers}
    with ExitStack() as stack:
        (reserved,) = stack.enter_context(
            placement.reserve(needs, placement.patience(plan))
        ).values()
        placement.check_software(set(reserved[0].nodes))
        if len(reserved) == 1:
            actor = ray.remote(TrainerWorker).options(**reserved[0].options())
            worker = actor.remote(plan.model, plan.config.train, 0, plan.trainer.budget)
            workers: list[Submit] = [worker.run.remote]
        else:
            stack.close()  # Ray Train reserves them again, and would not say what is missing
            workers = stack.enter_context(start_workers(plan))
        yield TrainerGroup(workers, plan.config.timeouts.train)
