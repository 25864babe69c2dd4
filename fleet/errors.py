"""The exceptions that the fleet raises on purpose, and the masking of secrets in messages."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping


class FleetError(Exception):
    """The fleet could not do what was asked. The message says why."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(masked(arg) if isinstance(arg, str) else arg for arg in args))


class ConfigError(FleetError, ValueError):
    """The config is wrong. The message names the key."""


class PublishRejected(FleetError):
    """The weights were refused, and the fleet still serves the previous version."""


class RequestRefused(FleetError):
    """An engine turned one request down, and remains sound."""


def describe(error: BaseException) -> str:
    """One line that says what went wrong, for a status or an event."""
    lines = masked(str(error)).strip().splitlines()
    if isinstance(error, FleetError):
        return " ".join(lines)
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def explain(error: Exception, doing: str, deadline: float) -> str:
    """The same for a call that had a deadline."""
    if isinstance(error, TimeoutError):
        return f"{doing} took more than {deadline:.3g} s"
    return f"{doing} failed: {describe(error)}"


def suggest(word: str, known: Iterable[str]) -> str:
    """A question that offers the nearest known word, to append to a message."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


SHORTEST = 6  # masking a value such as 4 or cuda would garble every log, and hide no secret

MASKS: dict[str, str] = {}
"""For this process: each text to hide, and what stands in for it."""


def mask(values: Mapping[str, str]) -> None:
    """Line by line, as logs are read, and also as Python and JSON would quote them."""
    for value, stand_in in values.items():
        for line in map(str.strip, value.splitlines()):
            if len(line) >= SHORTEST:
                forms = line, repr(line)[1:-1], json.dumps(line)[1:-1]
                MASKS.update(dict.fromkeys(forms, stand_in))


def masked(text: str) -> str:
    if not MASKS:
        return text
    masks = {stand_in: stand_in for stand_in in MASKS.values()} | MASKS  # never masked twice
    pattern = "|".join(map(re.escape, sorted(masks, key=len, reverse=True)))
    return re.sub(pattern, lambda found: masks[found[0]], text)
