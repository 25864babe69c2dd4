"""Waits on actors, for the trainer's side."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from fleet.errors import FleetError, describe

PING_EVERY_SECONDS = 10
PING_SECONDS = 120


def result_of(reference: Any, who: str, timeout: float) -> Any:
    with _unwrapping(who, timeout):
        return ray.get(reference, timeout=timeout)


@contextmanager
def _unwrapping(who: str, timeout: float) -> Iterator[None]:
    """Raises the actor's own exception, without Ray's wrapping."""
    try:
        yield
    except RayTaskError as error:
        raise error.cause from error
    except TimeoutError:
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


async def stream_while_responsive(stream: Any, coordinator: Any) -> AsyncGenerator[Any]:
    """The items of a generator that runs in the coordinator. Leaving early cancels it."""

    async def next_item() -> Any:
        reference = await anext(stream, None)
        return reference and await reference

    try:
        while True:
            coming = asyncio.create_task(next_item())
            with _unwrapping("the coordinator", PING_SECONDS):
                while not (await asyncio.wait([coming], timeout=PING_EVERY_SECONDS))[0]:
                    await asyncio.wait_for(coordinator.ping.remote(), PING_SECONDS)
                if (item := coming.result()) is None:
                    return
            yield item
    finally:
        coming.cancel()
        ray.cancel(stream, recursive=False)
