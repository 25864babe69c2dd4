"""The built-in rewards. They are written as a user's would be, and none grades thinking."""

import re
from decimal import Decimal
from typing import Any

from fleet.task import maths
from fleet.task.replies import final_answer, without_thinking

NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")


def exact(completion: str, answer: str) -> float:
    """But for the space around it, and how a number's value is written."""
    reply = without_thinking(completion)
    given, expected = (final_answer(text) or text for text in (reply, answer))
    if NUMBER.fullmatch(given) and NUMBER.fullmatch(expected):
        return float(Decimal(given) == Decimal(expected))
    return float(given == expected)


def math(completion: str, answer: str) -> float:
    marked = final_answer(reply := without_thinking(completion))
    given = maths.read_reply(marked or reply, marked=bool(marked))
    return float(maths.equivalent(expected_by_math(answer), given))


def expected_by_math(answer: str) -> maths.Reading:
    """A dataset may give the working too, as GSM8K and MATH do."""
    return maths.read_answer(final_answer(answer) or answer)


def last_number(completion: str, answer: str) -> float:
    return float(re.findall(r"-?\d+(?:\.\d+)?", without_thinking(completion))[-1:] == [answer])


def gym(completion: str, row: dict[str, Any], name: str, options: dict[str, Any]) -> float:
    from reasoning_gym import create_dataset
    from reasoning_gym.utils import extract_answer

    given = extract_answer(reply := without_thinking(completion)) or reply
    return float(create_dataset(name, **options, seed=0, size=1).score_answer(given, row))
