"""The RL loop: run a batch of episodes, update the policy, publish it, and evaluate."""

import time
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from itertools import chain
from typing import NamedTuple, Protocol

from anyio.from_thread import start_blocking_portal

from fleet import FleetError, PublishReport, Rollout, Sampling
from fleet.config import Train
from fleet.recipes.algorithm import Algorithm, Example, has_signal
from fleet.recipes.data.problems import Problem
from fleet.recipes.episodes import Episode, EpisodeRunner, Group, rewards_of, trainable
from fleet.recipes.metrics import record_evaluation, record_training
from fleet.recipes.scoring import Progress


class Trainer(Protocol):
    def update(self, examples: Sequence[Example], step: int) -> dict[str, float]: ...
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


def train(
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
    fleet, task = runner.fleet, runner.task
    coming: deque[Future[tuple[list[Group], float]]] = deque()

    def evaluation(after: int) -> Generator[Evaluation]:
        if task.held_out and (after % task.settings.eval_every == 0 or after == settings.steps):
            yield background.call(evaluate, runner, task.held_out, settings, after)

    with start_blocking_portal() as background:
        if not evaluated:
            yield from evaluation(done)
        for step in range(done + 1, settings.steps + 1):
            for later in range(step + len(coming), min(step + ahead, settings.steps) + 1):
                coming.append(background.start_task_soon(sample, runner, settings, later))
            groups, scoring = coming.popleft().result()
            examples = examples_of(groups, settings, runner.max_model_len)
            metrics = record_training(runner, groups, examples)
            require_a_score(episodes := [*chain(*groups)])
            began, trained = time.monotonic(), trainer.update(examples, step)
            fleet.log(
                trained | {"scoring_seconds": scoring, "train_seconds": time.monotonic() - began}
            )
            yield Step(step, episodes, metrics | trained, trainer.publish())
            yield from evaluation(step)


async def sample(runner: EpisodeRunner, settings: Train, step: int) -> tuple[list[Group], float]:
    """The groups, and the seconds for which only their rewards were awaited.

    Dynamic sampling goes on until enough groups have signal. Other recipes have one round.
    """
    sampling = _sampling(settings, settings.samples, settings.temperature)
    groups, scoring = list[Group](), 0.0
    for round in range(Algorithm.of(settings).rounds):
        problems = runner.task.source.draw(step, settings.prompts, round)
        groups += await runner.run(problems, sampling, "train", Progress(step - 1, settings.steps))
        scoring += time.monotonic() - max(episode.ended for episode in chain(*groups))
        if len(_with_signal(groups)) >= settings.prompts:
            break
    return groups, scoring


def examples_of(groups: Sequence[Group], settings: Train, context: float) -> list[Example]:
    def penalty(turn: Rollout) -> float:
        room = min(settings.max_tokens, context - len(turn.prompt_ids))
        return algorithm.penalty(len(turn.token_ids), room)

    algorithm, examples = Algorithm.of(settings), list[Example]()
    if algorithm.has_teacher:
        taught = (episode for episode in chain(*groups) if episode.token_advantages)
        return [
            Example(e.rollout, -penalty(e.turns[-1]), e.given, e.token_advantages) for e in taught
        ]
    if algorithm.rounds > 1:
        groups = _with_signal(groups)[: settings.prompts]
    for group in map(trainable, groups):
        earned = zip(group, rewards_of(group), strict=True)
        rewards = [reward - penalty(episode.turns[-1]) for episode, reward in earned]
        advantages = zip(group, algorithm.advantages(rewards), strict=True)
        examples += (Example(e.rollout, advantage, e.given) for e, advantage in advantages)
    return examples


async def evaluate(
    runner: EpisodeRunner, problems: Sequence[Problem], settings: Train, after: int = 0
) -> Evaluation:
    samples, temperature = runner.task.settings.eval_samples, runner.task.settings.eval_temperature
    if temperature is None:  # only sampled tokens estimate the divergence from a teacher
        is_sampled = samples > 1 or Algorithm.of(settings).has_teacher
        temperature = settings.temperature if is_sampled else 0
    sampling = _sampling(settings, samples, temperature)
    groups = await runner.run(problems, sampling, "eval", Progress(after, settings.steps))
    metrics = record_evaluation(runner, groups)
    return Evaluation(after, [*chain(*groups)], metrics)


def require_a_score(episodes: Sequence[Episode]) -> None:
    rewards = [episode.reward_failure for episode in episodes]
    teachers = [episode.teacher_failure for episode in episodes]
    for scorer, failures in ("reward", rewards), ("teacher", teachers):
        if all(e.rollout.error or failure for e, failure in zip(episodes, failures, strict=True)):
            rollout, failure = episodes[0].rollout, f"its {scorer}: {failures[0]}"
            cause = f"{rollout.error}: {rollout.error_detail}" if rollout.error else failure
            raise FleetError(f"every rollout failed, the first with {cause}")


def _with_signal(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if has_signal(rewards_of(trainable(group)))]


def _sampling(settings: Train, n: int, temperature: float) -> Sampling:
    return Sampling(
        n=n, temperature=temperature, max_tokens=settings.max_tokens, stop=settings.stop
    )
