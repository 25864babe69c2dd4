"""The RL loop: run a batch of episodes, update the policy, publish it, and evaluate."""

import math
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from statistics import mean
from typing import NamedTuple, Protocol

from anyio.from_thread import start_blocking_portal

from fleet import FleetError, PublishReport, Sampling
from fleet.config import Train
from fleet.recipes.algorithm import Example, examples_of, rewards_of
from fleet.recipes.episodes import Episode, EpisodeRunner


class Trainer(Protocol):
    def update(self, examples: Sequence[Example]) -> dict[str, float]: ...
    def publish(self) -> PublishReport: ...


class Step(NamedTuple):
    number: int
    episodes: list[Episode]
    metrics: dict[str, float]
    report: PublishReport


class Evaluation(NamedTuple):
    after: int
    """The number of steps before it."""
    episodes: list[Episode]
    metrics: dict[str, float]


def grpo(
    runner: EpisodeRunner,
    trainer: Trainer,
    settings: Train,
    *,
    done: int = 0,
    evaluated: bool = False,
    ahead: int = 0,
) -> Generator[Step | Evaluation]:
    """The episodes of `ahead` later steps run while this one trains.

    A resumed run has `done` steps behind it, and may have `evaluated` the last of them.
    """
    fleet, task, n = runner.fleet, runner.task, settings.samples
    sampling = Sampling(n=n, max_tokens=settings.max_tokens, temperature=settings.temperature)
    greedy = Sampling(max_tokens=settings.max_tokens, temperature=0)
    coming: deque[Future[list[Episode]]] = deque()

    def is_due(after: int) -> bool:
        on_time = after % task.settings.eval_every == 0 or after == settings.steps
        return on_time and bool(task.held_out)

    def evaluate(after: int) -> Evaluation:
        episodes = background.call(runner.run, task.held_out, greedy, "eval")
        metrics = summary(episodes, rewards_of(episodes), tools=bool(task.tools))
        fleet.log({f"eval_{name}": value for name, value in metrics.items()})
        return Evaluation(after, episodes, metrics)

    with start_blocking_portal() as background:
        if is_due(done) and not evaluated:
            yield evaluate(done)
        for number in range(done + 1, settings.steps + 1):
            for step in range(number + len(coming), min(number + ahead, settings.steps) + 1):
                problems = task.source.draw(step, settings.prompts)
                coming.append(background.start_task_soon(runner.run, problems, sampling, "train"))
            episodes = coming.popleft().result()
            groups = [trainable(episodes[i : i + n]) for i in range(0, len(episodes), n)]
            rewards = [reward for group in groups for reward in rewards_of(group)]
            fleet.log(metrics := summary(episodes, rewards, tools=bool(task.tools)))
            if all(episode.reward is None for episode in episodes):
                raise FleetError(f"every rollout failed, the first with {failure_of(episodes[0])}")

            examples = [example for group in groups for example in examples_of(group)]
            fleet.log(trained := trainer.update(examples))
            yield Step(number, episodes, metrics | trained, trainer.publish())
            if is_due(number):
                yield evaluate(number)


def trainable(episodes: Sequence[Episode]) -> list[Episode]:
    """An episode whose reward failed is still trained on, but one whose rollout failed is not."""
    return [episode for episode in episodes if not episode.rollout.error]


def summary(
    episodes: Sequence[Episode], rewards: Sequence[float], *, tools: bool
) -> dict[str, float]:
    metrics = {
        "reward_mean": mean(rewards or [math.nan]),
        "reward_errors": sum(episode.reward_failure is not None for episode in episodes),
        "cut_off_fraction": mean(float(e.rollout.finish_reason == "length") for e in episodes),
    }
    if tools:
        metrics["turns_mean"] = mean(episode.turns for episode in episodes)
        metrics["tool_errors"] = sum(episode.tool_errors for episode in episodes)
    return metrics


def failure_of(episode: Episode) -> str:
    rollout = episode.rollout
    if rollout.error:
        return f"{rollout.error}: {rollout.error_detail}"
    return f"its reward: {episode.reward_failure}"
