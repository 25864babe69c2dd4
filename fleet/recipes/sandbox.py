"""Runs the user's functions in Ray actors, so that a call that hangs or crashes fails alone."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorProxy
from ray.exceptions import RayError

from fleet import Fleet, FleetError, Status, errors
from fleet.cluster.nodes import on_node
from fleet.cluster.waiting import kill
from fleet.config import Timeouts
from fleet.recipes.functions import Function, FunctionCall, Outcome, failed
from fleet.runs.logs import send_output_to

ASYNC_CALLS = 256


class SandboxActor:
    @ray.method
    def prepare(
        self, functions: Sequence[Function], log: Path, masks: dict[str, str], fleet: Fleet | None
    ) -> None:
        errors.MASKS.update(masks)
        send_output_to(log)
        self._runner = asyncio.Runner()  # one for all calls: a module's client may be bound to it
        for function in functions:
            function.load()
        self._fleet, self._threads = fleet, ThreadPoolExecutor(ASYNC_CALLS)
        if fleet:  # here, since loading one would take much of a call's time
            for pool in {replica.pool for replica in fleet.status().replicas}:
                fleet.tokenizer_of(pool)


class SerialActor(SandboxActor):
    """Runs one call at a time on the main thread, where a function may use signals."""

    @ray.method
    def run(self, call: FunctionCall) -> Outcome:
        return _run_plainly(call, self._fleet, self._runner.run)


class ConcurrentActor(SandboxActor):
    """Runs many calls at once: async functions on its event loop, and others in threads."""

    @ray.method
    async def run(self, call: FunctionCall) -> Outcome:
        try:
            if call.function.is_async:
                return await call.run(self._fleet)
            running = self._threads.submit(_run_plainly, call, self._fleet, asyncio.run)
            return await asyncio.wrap_future(running)
        except BaseException as error:  # Ray would pass a CancelledError on to the loop
            return failed(error)


def _run_plainly(call: FunctionCall, fleet: Fleet | None, finish: Callable[[Any], Any]) -> Outcome:
    """No event loop is running here, since the function may start its own."""
    try:
        result = call.begin(fleet)
        return Outcome(call.convert(finish(result) if inspect.iscoroutine(result) else result))
    except BaseException as error:  # such as a library's own timeout
        return failed(error)


Actor = ActorProxy[SerialActor | ConcurrentActor]


class Shared:
    """Concurrent actors. A call takes the first that has room, so the rest may never start."""

    def __init__(self, count: int) -> None:
        self.actors: list[Actor | None] = [None] * count
        self.starting = [asyncio.Lock() for _ in range(count)]
        self._slots: asyncio.PriorityQueue[int] = asyncio.PriorityQueue()
        for slot in range(count * ASYNC_CALLS):
            self._slots.put_nowait(slot // ASYNC_CALLS)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[int]:
        """The index of an actor."""
        index = await self._slots.get()
        try:
            yield index
        finally:
            self._slots.put_nowait(index)


class Sandbox:
    """The actors start when they are first needed, on this node, which has the user's files."""

    def __init__(
        self,
        functions: Sequence[Function],
        workers: int,
        timeouts: Timeouts,
        log: Path,
        fleet: Fleet | None = None,
    ) -> None:
        self._fleet = fleet if any(function.takes_fleet for function in functions) else None
        self._functions, self._timeouts, self._log = functions, timeouts, log
        self._idle: asyncio.LifoQueue[Actor | None] = asyncio.LifoQueue()
        for _ in range(workers):
            self._idle.put_nowait(None)
        # A reward that asks a judge mostly waits, and a large pool has room for thousands.
        self._for_async, self._for_judged = Shared(1), Shared(workers if self._fleet else 0)
        self._actors: set[Actor] = set()
        self._asking: asyncio.Task[Status] | None = None

    async def run(self, call: FunctionCall) -> Outcome:
        if call.function.harmless:
            return await call.run()
        if call.function.is_async or call.function.takes_fleet:
            shared = self._for_judged if call.function.takes_fleet else self._for_async
            async with shared.slot() as index:
                if outcome := await self._run_concurrently(call, shared, index):
                    return outcome
        return await self._run_alone(call)

    def close(self) -> None:
        for actor in [*self._actors]:
            self._kill(actor)

    async def _run_concurrently(
        self, call: FunctionCall, shared: Shared, index: int
    ) -> Outcome | None:
        """None if the actor hung or crashed. Any of its calls may be why, so each is run alone."""
        async with shared.starting[index]:
            if (actor := shared.actors[index]) is None or actor not in self._actors:
                actor = await self._start(ConcurrentActor, max_concurrency=ASYNC_CALLS)
                shared.actors[index] = actor
        try:
            return await self._outcome(actor, call)
        except (TimeoutError, RayError):
            self._kill(actor)
            return None

    async def _run_alone(self, call: FunctionCall) -> Outcome:
        actor = await self._idle.get()
        try:
            actor = actor or await self._start(SerialActor)
            return await self._outcome(actor, call)
        except (TimeoutError, RayError) as error:
            assert actor  # or `_start` would have raised a FleetError
            self._kill(actor)
            actor, overdue = None, f"unfinished after {self._timeouts.reward:g} s"
            return Outcome(failure=overdue if type(error) is TimeoutError else "its process died")
        finally:
            self._idle.put_nowait(actor)

    async def _outcome(self, actor: Actor, call: FunctionCall) -> Outcome:
        """Raises TimeoutError. A judge that is slow or restarting is no fault of the reward's."""
        limits, busy = self._timeouts, False
        if not call.function.takes_fleet:
            return await asyncio.wait_for(actor.run.remote(call), limits.reward)
        running = asyncio.ensure_future(actor.run.remote(call))
        try:
            async with asyncio.timeout(limits.reward + limits.rollout + limits.start):
                while not (await asyncio.wait([running], timeout=limits.reward))[0]:
                    busy, was_busy = await self._fleet_is_busy(), busy
                    if not (busy or was_busy or running.done()):
                        raise TimeoutError
            return running.result()
        finally:
            running.cancel()

    async def _fleet_is_busy(self) -> bool:
        """Calls that began together share one answer."""
        assert self._fleet
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(asyncio.to_thread(self._fleet.status))
        return (await asyncio.shield(self._asking)).calls > 0

    async def _start(self, kind: type[SerialActor | ConcurrentActor], **options: Any) -> Actor:
        here = on_node(ray.get_runtime_context().get_node_id())
        actor: Actor = ray.remote(kind).options(num_cpus=0, **here, **options).remote()
        self._actors.add(actor)
        try:
            preparing = actor.prepare.remote(self._functions, self._log, errors.MASKS, self._fleet)
            await asyncio.wait_for(preparing, self._timeouts.start)
        except (TimeoutError, RayError) as error:
            cause = errors.describe(getattr(error, "cause", error))
            raise FleetError(f"cannot load the task's functions: {cause}") from error
        return actor

    def _kill(self, actor: Actor) -> None:
        self._actors.discard(actor)
        kill(actor)
