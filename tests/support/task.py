"""A user's rewards and tools, some of which misbehave."""

import asyncio
import os
import re
import threading
import time

from fleet import Sampling

GREEDY = Sampling(max_tokens=1, temperature=0)
TOGETHER = threading.Barrier(32)


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


def moody(completion):
    match completion:
        case "raise":
            raise KeyError("planted")
        case "hang":
            re.match("(a+)+$", "a" * 64 + "b")  # holds the GIL
        case "crash":
            os._exit(1)
        case "sleep":
            time.sleep(2.5)
    return float(completion)


async def moody_async(completion):
    await asyncio.sleep(600 if completion == "wait" else 0.5)
    return moody(completion)


def by_row(completion, answer, trouble):
    return moody(trouble) if trouble else len(completion) + float(answer)


def some(completions):
    return [None if text == "-" else float(text) for text in completions]


def anything(**_):
    return 1


def letters(completion, prompt):
    """A random model writes few. It stalls on "Hold" once the file that STALL names exists."""
    if prompt == "Hold" and os.path.exists(os.environ.get("STALL", "")):
        time.sleep(600)
    return len(re.findall("[a-z]", completion)) / 8


def verdict(batch):
    (rollout,) = batch
    assert rollout.replica == "frozen-0" and not rollout.error, rollout
    return rollout.logprobs[0]


def judged(messages, fleet):
    """The frozen pool's logprob of the word with which it would go on."""
    chat = [*messages, {"role": "user", "content": "?"}]
    return verdict(fleet.generate([chat], GREEDY, pool="frozen").rollouts)


async def judged_async(messages, fleet):
    chat = [*messages, {"role": "user", "content": "?"}]
    return verdict([rollout async for _, rollout in fleet.stream([chat], GREEDY, pool="frozen")])


def asking_once(completion, fleet, mark=None):
    """With `mark`, it raises if it is run again."""
    if mark:
        mark.touch(exist_ok=False)
    fleet.generate([[5]], Sampling(max_tokens=1), pool="frozen")
    return moody(completion)


def waiting(completion, fleet):
    """It returns only once 32 calls are in it at once."""
    TOGETHER.wait()
    return moody(completion) + fleet.status().step
