"""Blocking waits on actors, for code outside an event loop."""

from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from fleet.errors import FleetError, describe

PING_EVERY_SECONDS = 10
PING_SECONDS = 120


def result_of(reference: Any, who: str, timeout: float) -> Any:
    """Raises the actor's own exception, without Ray's wrapping."""
    try:
        return ray.get(reference, timeout=timeout)
    except RayTaskError as error:
        raise error.cause from error
    except GetTimeoutError:
        raise FleetError(f"{who} did not answer within {timeout:g} s") from None
    except RayError as error:
        raise FleetError(f"{who} was lost: {describe(error)}") from error


def while_responsive(
    reference: Any, coordinator: Any, tick: Callable[[], None] | None = None
) -> Any:
    """The coordinator's own waits have deadlines, so its caller only checks its pulse."""
    while not ray.wait([reference], timeout=1 if tick else PING_EVERY_SECONDS)[0]:
        result_of(coordinator.ping.remote(), "the coordinator", PING_SECONDS)
        if tick:
            tick()
    return result_of(reference, "the coordinator", PING_SECONDS)
