"""Waiting on actors: with a deadline, and with their own exceptions in place of Ray's."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import ray
from ray import ObjectRef
from ray.actor import ActorProxy
from ray.exceptions import RayActorError, RayError, RayTaskError

from fleet.control.calls import Finished
from fleet.errors import FleetError, describe

if TYPE_CHECKING:
    from fleet.cluster.actors import CoordinatorActor

PING_EVERY_SECONDS = 10
PING_SECONDS = 120

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger(__name__)


def kill(actor: ActorProxy[Any]) -> None:
    ray.kill(actor)  # type: ignore[arg-type]  # Ray's own annotation predates its typed handles


def awaited(remote: Callable[P, "ObjectRef[T]"]) -> Callable[P, Coroutine[Any, Any, T]]:
    """An actor's method as a coroutine function with the same signature."""
    return lambda *args, **kwargs: unwrapped(remote(*args, **kwargs))


async def unwrapped(reference: "ObjectRef[T]") -> T:
    """A call's result, or the actor's own exception. The caller sets the deadline."""
    try:
        return await reference
    except RayTaskError as error:
        if not isinstance(error.cause, FleetError):
            logger.error("%s", error)  # with the actor's traceback
        raise error.cause from error
    except RayActorError as error:
        raise ConnectionError(describe(error)) from error


@contextmanager
def waiting_for(who: str, timeout: float) -> Iterator[None]:
    """Around a wait on an actor: raises its own exception, or a FleetError if it is gone."""
    try:
        yield
    except RayTaskError as error:
        raise error.cause from error
    except TimeoutError:
        raise FleetError(f"{who} did not answer within {timeout:g} s") from None
    except RayError as error:
        raise FleetError(f"{who} was lost: {describe(error)}") from error


def while_responsive(
    reference: "ObjectRef[T]",
    coordinator: "ActorProxy[CoordinatorActor]",
    tick: Callable[[], None] | None = None,
) -> T:
    """The coordinator's own waits have deadlines, so its caller only checks that it answers."""
    while not ray.wait([reference], timeout=1 if tick else PING_EVERY_SECONDS)[0]:
        with waiting_for("the coordinator", PING_SECONDS):
            ray.get(coordinator.ping.remote(), timeout=PING_SECONDS)
        if tick:
            tick()
    with waiting_for("the coordinator", PING_SECONDS):
        return ray.get(reference, timeout=PING_SECONDS)


def items_while_responsive(
    stream: Any, coordinator: "ActorProxy[CoordinatorActor]"
) -> "Iterator[ObjectRef[Finished]]":
    """The same for the items of `CoordinatorActor.generate`."""
    while True:
        while not ray.wait([stream], timeout=PING_EVERY_SECONDS)[0]:
            while_responsive(coordinator.ping.remote(), coordinator)
        if (reference := next(stream, None)) is None:
            return
        yield reference


async def await_while_responsive(
    work: Awaitable[T], coordinator: "ActorProxy[CoordinatorActor]"
) -> T:
    """`while_responsive` on an event loop."""
    coming = asyncio.ensure_future(work)
    try:
        with waiting_for("the coordinator", PING_SECONDS):
            while not (await asyncio.wait([coming], timeout=PING_EVERY_SECONDS))[0]:
                await asyncio.wait_for(coordinator.ping.remote(), PING_SECONDS)
            return coming.result()
    finally:
        coming.cancel()


@contextmanager
def repeating(work: Callable[[], object], seconds: float) -> Iterator[None]:
    """Through a long block, so that an actor that waits on this process knows that it lives."""

    def keep_working() -> None:
        while not done.wait(seconds):
            work()

    done = threading.Event()
    threading.Thread(target=keep_working, daemon=True).start()
    try:
        yield
    finally:
        done.set()
