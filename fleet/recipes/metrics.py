"""What the loop records about its episodes: each one's reward, and the figures of a batch."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from statistics import fmean

from fleet import Fleet, Reward
from fleet.recipes.algorithm import Example, has_signal
from fleet.recipes.episodes import Episode, EpisodeRunner, Group, rewards_of, trainable
from fleet.recipes.task import LoadedTask

MAX_PARTS = 100  # with a metric each. A reward may make up new names without end


def record_training(
    runner: EpisodeRunner, groups: Sequence[Group], examples: Sequence[Example]
) -> dict[str, float]:
    """A failed reward counts as the worst of its group, and a failed rollout not at all."""
    sound, episodes = list(map(trainable, groups)), [*chain(*groups)]
    rewards = list(map(rewards_of, sound))
    earned = dict(zip(chain(*sound), chain(*rewards), strict=True))
    means = {e.rollout.id: e.advantage + sum(e.token_advantages) / e.written for e in examples}
    _store(runner.fleet, episodes, earned if runner.task.scorers else {}, means)
    metrics = _summary(runner, episodes, [*earned.values()])
    if not runner.teacher:
        metrics["no_signal_fraction"] = fmean(not has_signal(group) for group in rewards)
    runner.fleet.log(metrics)
    return metrics


def record_evaluation(runner: EpisodeRunner, groups: Sequence[Group]) -> dict[str, float]:
    """A rollout or a reward that failed counts as the worst of all."""
    fleet, task, episodes = runner.fleet, runner.task, [*chain(*groups)]
    counted = [episode for episode in episodes if task.scorers and not episode.is_unscored]
    earned = dict(zip(counted, rewards_of(counted), strict=True))
    _store(fleet, episodes, earned, {})
    metrics = _summary(runner, episodes, [*earned.values()])
    if task.scorers and len(groups[0]) > 1:
        metrics |= _passes(groups, earned)
        failed = [episode for episode in counted if episode.reward is None]
        for name, values in _parts(task, episodes).items():
            scored = dict.fromkeys(failed, min(0.0, *values.values())) | values
            metrics |= {f"{key}/{name}": value for key, value in _passes(groups, scored).items()}
    fleet.log({f"eval_{name}": value for name, value in metrics.items()})
    return metrics


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The expected best of k drawn without replacement. For 0 and 1 that is unbiased pass@k."""
    draws = math.comb(len(rewards), k)
    return sum(one * (math.comb(worse, k - 1) / draws) for worse, one in enumerate(sorted(rewards)))


def _passes(groups: Sequence[Group], earned: Mapping[Episode, float]) -> dict[str, float]:
    """A problem counts if the reward applies to any of its rollouts."""
    samples, least = len(groups[0]), min([0.0, *earned.values()])
    sizes = sorted({samples, *(1 << power for power in range(samples.bit_length()))})
    rows = [[earned.get(e, least) for e in group] for group in groups if earned.keys() & group]
    return {f"pass@{k}": _mean([pass_at(k, row) for row in rows]) for k in sizes}


def _mean(values: Collection[float]) -> float:
    """It cannot overflow, though a part may be any number that the model wrote."""
    return math.fsum(value / len(values) for value in values) if values else math.nan


def _summary(
    runner: EpisodeRunner, episodes: Sequence[Episode], rewards: Sequence[float]
) -> dict[str, float]:
    metrics = _of_rewards(runner.task, episodes, rewards) if runner.task.scorers else {}
    if runner.teacher:
        taught = [episode for episode in episodes if episode.token_advantages]
        gap, tokens = sum(sum(e.token_advantages) for e in taught), sum(e.written for e in taught)
        metrics["teacher_kl"] = -gap / tokens if tokens else math.nan
        metrics["teacher_errors"] = sum(e.teacher_failure is not None for e in episodes)
    lengths = [episode.written for episode in episodes if not episode.rollout.error] or [0]
    metrics |= {
        "cut_off_fraction": fmean(e.rollout.finish_reason == "length" for e in episodes),
        "length_mean": fmean(lengths),
        "length_max": max(lengths),
    }
    if runner.task.tools:
        metrics["turns_mean"] = fmean(len(episode.turns) for episode in episodes)
        metrics["tool_errors"] = sum(episode.tool_errors for episode in episodes)
    return metrics


def _of_rewards(
    task: LoadedTask, episodes: Sequence[Episode], rewards: Sequence[float]
) -> dict[str, float]:
    metrics = {
        "reward_mean": fmean(rewards or [math.nan]),
        **{
            f"reward/{name}": _mean(values.values())
            for name, values in _parts(task, episodes).items()
        },
        "reward_errors": sum(bool(e.reward_failure or e.teacher_failure) for e in episodes),
    }
    if unscored := fmean(episode.is_unscored for episode in episodes):
        metrics["unscored_fraction"] = unscored
    return metrics


def _parts(task: LoadedTask, episodes: Sequence[Episode]) -> dict[str, dict[Episode, float]]:
    """None if there is only one, which is then the reward itself."""
    parts = defaultdict[str, dict[Episode, float]](dict)
    for episode in episodes:
        for name, value in episode.parts.items():
            parts[name][episode] = value
    several = len(task.scorers) > 1 or len(parts) > 1
    return dict([*parts.items()][:MAX_PARTS]) if several else {}


def _store(
    fleet: Fleet,
    episodes: Sequence[Episode],
    earned: Mapping[Episode, float],
    advantages: Mapping[str, float],
) -> None:
    rewards = (
        Reward(
            earned.get(episode),
            parts=episode.parts,
            advantage=advantages.get(episode.rollout.id),
            error=episode.reward_failure
            or (episode.teacher_failure and f"teacher: {episode.teacher_failure}"),
            earlier_turns=[turn.id for turn in episode.turns[:-1]],
        )
        for episode in episodes
    )
    fleet.log_rewards((episode.rollout for episode in episodes), rewards)
