"""Built-in tasks, whose answers can be checked."""

import random
import re
from typing import NamedTuple


class Problem(NamedTuple):
    messages: list[dict[str, str]]
    answer: str


class Sums:
    """Add two digits. A reply earns 1 if the last number in it is the sum."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def draw(self, step: int, count: int) -> list[Problem]:
        """The same for a step whether or not the run was resumed."""
        digit = random.Random(f"{self._seed},{step}").randrange
        return [
            Problem([{"role": "user", "content": f"What is {a} + {b}?"}], str(a + b))
            for a, b in [(digit(10), digit(10)) for _ in range(count)]
        ]

    def reward(self, problem: Problem, reply: str) -> float:
        return float(re.findall(r"-?\d+(?:\.\d+)?", reply)[-1:] == [problem.answer])


TASKS = {"sums": Sums}
