"""Runs users' functions in Ray actors, so that a call that hangs or crashes fails alone."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from fleet import FleetError, errors
from fleet.cluster import placement
from fleet.config import Timeouts
from fleet.errors import describe
from fleet.recipes.task.functions import Function
from fleet.runs.logs import send_output_to

ASYNC_CALLS = 256


class Outcome(NamedTuple):
    value: Any = None
    failure: str | None = None


class Job(NamedTuple):
    function: Function
    arguments: Mapping[str, Any]
    convert: Callable[[Any], Any]
    """Checks the result, and makes of it something that can be sent back."""

    async def run(self) -> Outcome:
        try:
            result = self.function.load()(**self.arguments)
            return Outcome(self.convert(await result if inspect.isawaitable(result) else result))
        except (Exception, SystemExit) as error:
            return _failed(error)


def _failed(error: BaseException) -> Outcome:
    traceback.print_exception(error)
    return Outcome(failure=describe(error))


class Lone:
    """One call at a time, on the main thread, where a function may use signals."""

    def prepare(self, functions: Sequence[Function], log: Path, masks: dict[str, str]) -> None:
        errors.MASKS.update(masks)
        send_output_to(log)
        self._runner = asyncio.Runner()  # one loop for all, which a module's client may be bound to
        for function in functions:
            function.load()

    def call(self, job: Job) -> Outcome:
        """Not inside a loop, since the function may run one of its own."""
        try:
            result = job.function.load()(**job.arguments)
            if inspect.iscoroutine(result):
                result = self._runner.run(result)
            return Outcome(job.convert(result))
        except BaseException as error:  # such as a library's own timeout
            return _failed(error)


class Shared:
    """Many calls of async functions at once."""

    prepare = Lone.prepare

    async def call(self, job: Job) -> Outcome:
        try:
            return await job.run()
        except BaseException as error:  # Ray would pass a CancelledError on to the loop
            return _failed(error)


class Sandbox:
    """The actors start when they are first needed, on this node, which has the user's files."""

    def __init__(
        self, functions: Sequence[Function], workers: int, timeouts: Timeouts, log: Path
    ) -> None:
        self._functions, self._timeouts, self._log = functions, timeouts, log
        self._idle: asyncio.LifoQueue[Any] = asyncio.LifoQueue()
        for _ in range(workers):
            self._idle.put_nowait(None)
        self._shared: Any = None
        self._sharing, self._starting = asyncio.Semaphore(ASYNC_CALLS), asyncio.Lock()
        self._actors: set[Any] = set()

    async def run(self, job: Job) -> Outcome:
        if job.function.harmless:
            return await job.run()
        if job.function.is_async:
            async with self._sharing:
                if outcome := await self._run_shared(job):
                    return outcome
        return await self._run_alone(job)

    def close(self) -> None:
        for actor in [*self._actors]:
            self._kill(actor)

    async def _run_shared(self, job: Job) -> Outcome | None:
        """None if a call has hung or crashed. It may be another, so each then runs alone."""
        async with self._starting:
            if self._shared not in self._actors:
                self._shared = await self._start(Shared, max_concurrency=ASYNC_CALLS)
        try:
            return await self._call(actor := self._shared, job)
        except (TimeoutError, RayError):
            self._kill(actor)
            return None

    async def _run_alone(self, job: Job) -> Outcome:
        actor = await self._idle.get()
        try:
            return await self._call(actor := actor or await self._start(Lone), job)
        except (TimeoutError, RayError) as error:
            self._kill(actor)
            actor, overdue = None, f"unfinished after {self._timeouts.reward:g} s"
            return Outcome(failure=overdue if type(error) is TimeoutError else "its process died")
        finally:
            self._idle.put_nowait(actor)

    async def _call(self, actor: Any, job: Job) -> Outcome:
        outcome: Outcome = await asyncio.wait_for(actor.call.remote(job), self._timeouts.reward)
        return outcome

    async def _start(self, kind: type, **options: Any) -> Any:
        here = placement.on_node(ray.get_runtime_context().get_node_id())
        actor: Any = ray.remote(kind).options(num_cpus=0, **here, **options).remote()
        self._actors.add(actor)
        try:
            preparing = actor.prepare.remote(self._functions, self._log, errors.MASKS)
            await asyncio.wait_for(preparing, self._timeouts.start)
        except (TimeoutError, RayError) as error:
            cause = describe(getattr(error, "cause", error))
            raise FleetError(f"cannot load the task's functions: {cause}") from error
        return actor

    def _kill(self, actor: Any) -> None:
        self._actors.discard(actor)
        ray.kill(actor)
