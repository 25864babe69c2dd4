"""Where problems come from. A step draws the same ones whether or not the run was resumed."""

import random
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, Protocol

from fleet.errors import ConfigError, describe, suggest
from fleet.task.problems import Problem


class Source(Protocol):
    def draw(self, step: int, count: int) -> list[Problem]:
        """Steps count from 1. A generator's step 0 is for holding out."""


class Shuffled:
    """Every row once, and then again in another order."""

    def __init__(self, problems: list[Problem], seed: int) -> None:
        self.problems, self._seed = problems, seed
        self._epoch = lru_cache(1)(self._shuffled)

    def draw(self, step: int, count: int) -> list[Problem]:
        places = (divmod(i, len(self.problems)) for i in range((step - 1) * count, step * count))
        return [self._epoch(epoch)[index] for epoch, index in places]

    def _shuffled(self, epoch: int) -> list[Problem]:
        return random.Random(f"{self._seed},{epoch}").sample(self.problems, len(self.problems))


class Sums:
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def draw(self, step: int, count: int) -> list[Problem]:
        digit = _random(self._seed, step).randrange
        pairs = [(digit(10), digit(10)) for _ in range(count)]
        return [Problem(f"What is {a} + {b}?", str(a + b), {}) for a, b in pairs]


class Gym:
    """One of reasoning-gym's generators."""

    def __init__(self, name: str, options: Mapping[str, Any], seed: int) -> None:
        try:
            from reasoning_gym.factory import DATASETS
        except ImportError:
            raise ConfigError("task.dataset: install reasoning-gym, or the `gym` extra") from None
        if name not in DATASETS:
            raise ConfigError(
                f"task.dataset: reasoning-gym has no {name!r}.{suggest(name, DATASETS)}"
            )
        self._name, self._options, self._seed = name, options, seed
        try:
            self.draw(0, 1)
        except Exception as error:
            raise ConfigError(f"task.options: {name} refuses them: {describe(error)}") from None

    def draw(self, step: int, count: int) -> list[Problem]:
        from reasoning_gym import create_dataset

        seed = _random(self._seed, step).getrandbits(31)
        entries = create_dataset(self._name, **self._options, seed=seed, size=count)
        return [Problem(entry["question"], entry["answer"], entry) for entry in entries]


def _random(seed: int, step: int) -> random.Random:
    """Every run holds out the same problems."""
    return random.Random(f"{seed},{step}" if step else "held out")
