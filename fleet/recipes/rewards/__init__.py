"""The built-in rewards. They are written as a user's would be, and none grades thinking."""

import re
from decimal import Decimal
from typing import Any

from fleet.recipes.rewards import maths
from fleet.recipes.rewards.replies import final_answer, without_thinking

NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
# Only in these forms is a mark surely no part of the text itself, such as a row of a grid.
MARKED_ROW = re.compile(r"(.*\s)?#### +[^\s#][^\n]*|\\boxed\{.*\}|<answer>.*</answer>", re.DOTALL)


def exact(completion: str, answer: str) -> float:
    """Ignores the space around the answer, and how a number is written."""
    reply = without_thinking(completion)
    expected = _value_of(answer) if MARKED_ROW.fullmatch(answer) else answer
    tagged = reply.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    if NUMBER.fullmatch(given := _value_of(reply)) and NUMBER.fullmatch(expected):
        return float(Decimal(given) == Decimal(expected))
    return float(expected == given or answer == tagged)  # whose own text may look like a mark


def math(completion: str, answer: str) -> float:
    marked = final_answer(reply := without_thinking(completion))
    given = maths.read_marked(marked.text, marked.runs_on) if marked else maths.read_unmarked(reply)
    return float(maths.equivalent(expected_by_math(answer), given))


def expected_by_math(answer: str) -> maths.Reading:
    """A dataset may give the working too, as GSM8K and MATH do."""
    return maths.read_answer(_value_of(answer))


def _value_of(text: str) -> str:
    return marked.text if (marked := final_answer(text)) else text


def last_number(completion: str, answer: str) -> float:
    return float(re.findall(r"-?\d+(?:\.\d+)?", without_thinking(completion))[-1:] == [answer])


def first_word(completion: str, answer: str) -> float:
    return float(re.findall(r"\w+", without_thinking(completion).lower())[:1] == [answer])


def gym(completion: str, row: dict[str, Any], name: str, options: dict[str, Any]) -> float:
    from reasoning_gym import create_dataset
    from reasoning_gym.utils import extract_answer

    given = extract_answer(reply := without_thinking(completion)) or reply
    return float(create_dataset(name, **options, seed=0, size=1).score_answer(given, row))
