"""A measure beside its baseline, and how the two are timed."""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import NamedTuple

ROUNDS = 3


class Result(NamedTuple):
    name: str
    value: float
    unit: str
    baseline: float
    """In the same unit."""
    target: str
    met: bool
    profile: dict[str, float]
    """Where the value's time went, or what else explains it."""

    def __str__(self) -> str:
        name, value, unit, baseline, target, met, profile = self
        ratio = f" ({value / baseline:.3g}x)" if baseline else ""
        parts = ", ".join(f"{part} {figure:.3g}" for part, figure in profile.items())
        verdict = f"Target {target}: {'met' if met else 'MISSED'}"
        line = f"{name}: {value:.4g} {unit} beside {baseline:.4g}{ratio}. {verdict}"
        return line + f" [{parts}]" * bool(parts)


def compare(
    name: str,
    value: float,
    unit: str,
    baseline: float,
    *,
    at_least: float = 0,
    at_most: float = float("inf"),
    **profile: float,
) -> Result:
    """The bounds are on the value as a multiple of the baseline."""
    target = f"at least {at_least:.3g}x" if at_least else f"at most {at_most:.3g}x"
    met = at_least <= value / baseline <= at_most
    return Result(name, value, unit, baseline, target, met, profile)


def paired(measure: Callable[[], dict[str, float]], rounds: int = ROUNDS) -> dict[str, float]:
    """Medians, after a round to warm up. Each round measures every side, so noise falls on all."""
    _, *results = (measure() for _ in range(rounds + 1))
    return {name: median(result[name] for result in results) for name in results[0]}


def timed(work: Callable[[], object]) -> float:
    began = perf_counter()
    work()
    return perf_counter() - began
