"""The exceptions that the fleet raises on purpose."""

import difflib
from collections.abc import Iterable

from fleet.masking import masked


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


def suggest(word: str, known: Iterable[str]) -> str:
    """A question that offers the nearest known word, to append to a message."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
