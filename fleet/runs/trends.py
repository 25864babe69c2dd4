"""Early signs that training is going wrong, in the metrics of a run's steps."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple


class Sign(NamedTuple):
    metric: str
    steps: int
    """It is judged by the median of so many, so that one odd batch is no sign."""
    holds: Callable[[float, float], bool]
    """Of that median now, and in the first steps."""
    words: str


SIGNS = (
    Sign(
        "mismatch_kl",
        5,
        lambda now, first: now > max(3 * first, 0.005),  # rounding alone gives up to about 0.002
        "the KL between the engine and the trainer has risen from {first:.2g} to {now:.2g}",
    ),
    Sign(
        "entropy",
        5,
        lambda now, first: 0 <= now < first / 4,
        "entropy has collapsed from {first:.2g} to {now:.2g}",
    ),
    Sign("cut_off_fraction", 3, lambda now, _: now > 0.5, "{now:.0%} of rollouts are cut off"),
    Sign(
        "no_signal_fraction",
        3,
        lambda now, _: now > 0.5,
        "{now:.0%} of groups have no signal, since their rewards are all equal",
    ),
)


class Trend(NamedTuple):
    step: int
    """The first of the unbroken run of steps in which it has held."""
    words: str


class Trends:
    def __init__(self) -> None:
        self.current: dict[str, Trend] = {}
        """By metric, those that held at the last step that had it."""
        self._first: dict[str, float] = {}
        self._latest = defaultdict[str, deque[float]](deque)

    def add(self, step: int, metrics: Mapping[str, float | None]) -> list[str]:
        """Of a step that has ended. Returns the words of those that begin with it."""
        begun = []
        for metric, steps, holds, words in SIGNS:
            if (value := metrics.get(metric)) is None:
                continue
            (latest := self._latest[metric]).append(value)
            if len(latest) < steps:
                continue
            first = self._first.setdefault(metric, now := median(latest))
            latest.popleft()
            before = self.current.pop(metric, None)
            if holds(now, first):
                said = words.format(first=first, now=now)
                self.current[metric] = Trend(before.step if before else step, said)
                begun += [said] * (not before)
        return begun


def with_cut_off(
    metrics: Mapping[str, float | None], cut_off: int | None, rollouts: int
) -> Mapping[str, float | None]:
    """The fleet counts those itself, for a trainer that does not log them."""
    if cut_off is None or not rollouts:
        return metrics
    return {"cut_off_fraction": cut_off / rollouts, **metrics}
