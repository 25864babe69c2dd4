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
        self._random = random.Random(seed)

    def draw(self) -> Problem:
        a, b = self._random.randrange(10), self._random.randrange(10)
        question = f"What is {a} + {b}?"
        return Problem([{"role": "user", "content": question}], str(a + b))

    def reward(self, problem: Problem, reply: str) -> float:
        return float(re.findall(r"-?\d+(?:\.\d+)?", reply)[-1:] == [problem.answer])


TASKS = {"sums": Sums}
