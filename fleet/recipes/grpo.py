"""The GRPO loop."""

import math
from collections import deque
from collections.abc import Collection, Generator, Sequence
from concurrent.futures import Future
from statistics import mean, pstdev
from typing import NamedTuple, Protocol

from anyio.from_thread import start_blocking_portal

from fleet import FleetError, PublishReport, Rollout, Sampling
from fleet.config import Train
from fleet.recipes.episodes import Episode, Player

ROUNDING = 1e-8  # rewards that differ by less are the same sum, added up in another order


class Example(NamedTuple):
    rollout: Rollout
    advantage: float
    given: Collection[int] = ()
    """The places of the tokens that the model did not write, which the loss leaves out."""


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
    """Steps."""
    episodes: list[Episode]
    metrics: dict[str, float]


def grpo(
    player: Player,
    trainer: Trainer,
    settings: Train,
    *,
    done: int = 0,
    evaluated: bool = False,
    ahead: int = 0,
) -> Generator[Step | Evaluation]:
    """The episodes of `ahead` later steps are played while this one trains.

    A resumed run has `done` steps behind it, and may have `evaluated` the last of them.
    """
    fleet, task, n = player.fleet, player.task, settings.samples
    sampling = Sampling(n=n, max_tokens=settings.max_tokens, temperature=settings.temperature)
    greedy = Sampling(max_tokens=settings.max_tokens, temperature=0)
    coming: deque[Future[list[Episode]]] = deque()

    def is_due(after: int) -> bool:
        on_time = after % task.settings.eval_every == 0 or after == settings.steps
        return on_time and bool(task.held_out)

    def evaluate(after: int) -> Evaluation:
        episodes = background.call(player.play, task.held_out, greedy, "eval")
        metrics = summary(episodes, earned(episodes), tools=bool(task.tools))
        fleet.log({f"eval_{name}": value for name, value in metrics.items()})
        return Evaluation(after, episodes, metrics)

    with start_blocking_portal() as background:
        if is_due(done) and not evaluated:
            yield evaluate(done)
        for number in range(done + 1, settings.steps + 1):
            for step in range(number + len(coming), min(number + ahead, settings.steps) + 1):
                problems = task.source.draw(step, settings.prompts)
                coming.append(background.start_task_soon(player.play, problems, sampling, "train"))
            episodes = coming.popleft().result()
            groups = [sound(episodes[start : start + n]) for start in range(0, len(episodes), n)]
            rewards = [reward for group in groups for reward in earned(group)]
            fleet.log(metrics := summary(episodes, rewards, tools=bool(task.tools)))
            if all(episode.reward is None for episode in episodes):
                raise FleetError(f"every rollout failed, the first with {failure_of(episodes[0])}")

            examples = [example for group in groups for example in ranked(group)]
            fleet.log(trained := trainer.update(examples))
            yield Step(number, episodes, metrics | trained, trainer.publish())
            if is_due(number):
                yield evaluate(number)


def sound(episodes: Sequence[Episode]) -> list[Episode]:
    """Those that may be trained on. A reward that failed is no reason not to."""
    return [episode for episode in episodes if not episode.rollout.error]


def earned(episodes: Sequence[Episode]) -> list[float]:
    """One without a reward gets 0, or the lowest of the others if that is less."""
    least = min([0.0, *(episode.reward for episode in episodes if episode.reward is not None)])
    return [least if episode.reward is None else episode.reward for episode in episodes]


def ranked(group: Sequence[Episode]) -> list[Example]:
    """Each reward relative to the others for its prompt."""
    relative = advantages(earned(group))
    return [Example(e.rollout, one, e.given) for e, one in zip(group, relative, strict=True)]


def advantages(rewards: Sequence[float]) -> list[float]:
    if len(rewards) < 2 or (spread := pstdev(rewards)) < ROUNDING:
        return [0.0] * len(rewards)
    middle = mean(rewards)
    return [(reward - middle) / spread for reward in rewards]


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
