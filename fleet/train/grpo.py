"""The GRPO loop."""

from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev
from typing import NamedTuple, Protocol

from fleet import Batch, Fleet, FleetError, PendingBatch, PublishReport, Rollout, Sampling
from fleet.config import Train
from fleet.train.tasks import Problem, Sums


class Example(NamedTuple):
    rollout: Rollout
    advantage: float


class Trainer(Protocol):
    def update(self, examples: Sequence[Example]) -> dict[str, float]: ...
    def publish(self) -> PublishReport: ...


class Step(NamedTuple):
    number: int
    batch: Batch
    metrics: dict[str, float]
    report: PublishReport


def grpo(
    fleet: Fleet, trainer: Trainer, task: Sums, settings: Train, *, done: int = 0, ahead: int = 0
) -> Iterator[Step]:
    """The rollouts of `ahead` later steps are generated while this one trains."""
    n = settings.samples
    sampling = Sampling(n=n, max_tokens=settings.max_tokens, temperature=settings.temperature)
    coming: deque[tuple[list[Problem], PendingBatch]] = deque()
    for number in range(done + 1, settings.steps + 1):
        for step in range(number + len(coming), min(number + ahead, settings.steps) + 1):
            problems = task.draw(step, settings.prompts)
            prompts = [problem.messages for problem in problems]
            coming.append((problems, fleet.submit(prompts, sampling, pool=settings.pool)))
        problems, pending = coming.popleft()
        batch = pending.result()

        examples: list[Example] = []
        rewards: list[float] = []
        for index, problem in enumerate(problems):
            group = [r for r in batch.rollouts[index * n : (index + 1) * n] if r.error is None]
            earned = [task.reward(problem, rollout.text) for rollout in group]
            examples += map(Example, group, advantages(earned))
            rewards += earned
        if not examples:
            first = batch.rollouts[0]
            raise FleetError(
                f"every rollout failed, the first with {first.error}: {first.error_detail}"
            )

        metrics = {"reward_mean": fmean(rewards), **trainer.update(examples)}
        fleet.log(metrics)
        yield Step(number, batch, metrics, trainer.publish())


def advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward relative to the others for its prompt."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), pstdev(rewards)
    return [(reward - mean) / spread for reward in rewards]
