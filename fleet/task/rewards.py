"""The built-in rewards. They are written as a user's would be."""

import re
from decimal import Decimal
from typing import Any

PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")


def exact(completion: str, answer: str) -> float:
    """But for the space around it, and a number's trailing zeros."""
    given = completion.strip()
    if PLAIN_NUMBER.fullmatch(given) and PLAIN_NUMBER.fullmatch(answer):
        return float(Decimal(given) == Decimal(answer))
    return float(given == answer)


def math(completion: str, answer: str) -> float:
    from math_verify import parse, verify

    gold = answer.rpartition("####")[2].strip()  # GSM8K puts its working before that
    marked = "\\boxed" in gold or gold.replace("\\$", "").count("$") > 1
    if not (
        expected := parse(gold if marked else f"\\boxed{{{gold}}}", fallback_mode="no_fallback")
    ):
        raise ValueError(f"math-verify cannot read the answer {gold[:80]!r}")
    return float(verify(expected, parse(completion)))


def last_number(completion: str, answer: str) -> float:
    return float(re.findall(r"-?\d+(?:\.\d+)?", completion)[-1:] == [answer])


def gym(completion: str, row: dict[str, Any], name: str, options: dict[str, Any]) -> float:
    from reasoning_gym import create_dataset
    from reasoning_gym.utils import extract_answer

    given = extract_answer(completion) or completion.strip()
    return float(create_dataset(name, **options, seed=0, size=1).score_answer(given, row))
