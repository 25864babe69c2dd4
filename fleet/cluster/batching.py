"""Many requests in one Ray call, which costs far more than routing a request does.

One call at a time carries requests to an actor, and one at a time brings results back. So a batch
is whatever came up during the last, and a lone request does not wait.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from fleet.errors import FleetError, describe

BATCH = 128
ENDED_AT_ONCE = 4  # requests, in one turn of the caller's loop

Q = TypeVar("Q")
R = TypeVar("R")

logger = logging.getLogger(__name__)


@dataclass
class Interim(Generic[R]):
    """What a request reports before its result."""

    value: R


Outcomes = list[tuple[int, R | Interim[R] | FleetError]]


class Caller(Generic[Q, R]):
    """Whoever awaits a request sets its deadline."""

    def __init__(
        self,
        submit: Callable[[dict[int, Q | None]], Awaitable[None]],
        collect: Callable[[], Awaitable[Outcomes[R]]],
    ) -> None:
        self._submit, self._collect = submit, collect
        self._ids = itertools.count()
        self._unsent: dict[int, Q | None] = {}
        """None cancels a request."""
        self._results: dict[int, asyncio.Future[R]] = {}
        self._reports: dict[int, Callable[[R], None] | None] = {}
        self._tasks: dict[Callable[[], Awaitable[None]], asyncio.Task[None]] = {}

    async def __call__(self, request: Q, report: Callable[[R], None] | None = None) -> R:
        id, result = next(self._ids), asyncio.get_running_loop().create_future()
        self._unsent[id], self._results[id], self._reports[id] = request, result, report
        self._keep(self._sending)
        self._keep(self._receiving)
        try:
            return await self._results[id]
        except asyncio.CancelledError:
            self._unsent[id] = None  # or the engine would go on with it
            self._keep(self._sending)
            raise
        finally:
            del self._results[id], self._reports[id]

    def _keep(self, work: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            try:
                await work()
            except Exception as error:
                for id in self._results:
                    self._resolve(id, error)
            finally:
                del self._tasks[work]

        if work not in self._tasks:
            self._tasks[work] = asyncio.create_task(run())

    async def _sending(self) -> None:
        while self._unsent:
            await _while_growing(lambda: len(self._unsent))
            batch, self._unsent = self._unsent, {}
            await self._submit(batch)

    async def _receiving(self) -> None:
        while not all(result.done() for result in self._results.values()):
            for count, (id, outcome) in enumerate(await self._collect(), 1):
                self._resolve(id, outcome)
                if not count % ENDED_AT_ONCE:
                    await asyncio.sleep(0)

    def _resolve(self, id: int, outcome: R | Interim[R] | Exception) -> None:
        if (result := self._results.get(id)) and not result.done():
            if isinstance(outcome, Exception):
                result.set_exception(outcome)
            elif not isinstance(outcome, Interim):
                result.set_result(outcome)
            elif report := self._reports[id]:
                report(outcome.value)


class Callee(Generic[Q, R]):
    def __init__(
        self,
        work: Callable[[Q, Callable[[R], None]], Awaitable[R]],
        share: Callable[[R], float] = lambda _: 0,
    ) -> None:
        """`share` tells how much of a batch a large result takes up."""
        self._work, self._share = work, share
        self._running: dict[int, asyncio.Task[None]] = {}
        self._finished: asyncio.Queue[tuple[int, R | Interim[R] | FleetError]] = asyncio.Queue()

    def submit(self, requests: dict[int, Q | None]) -> None:
        for id, request in requests.items():
            if request is not None:
                self._running[id] = asyncio.create_task(self._run(id, request))
            elif task := self._running.pop(id, None):
                task.cancel()

    async def collect(self) -> Outcomes[R]:
        batch, taken = [await self._finished.get()], 0.0
        await _while_growing(self._finished.qsize)
        while len(batch) < BATCH and not self._finished.empty():
            _, outcome = batch[-1]
            last = outcome.value if isinstance(outcome, Interim) else outcome
            if not isinstance(last, FleetError) and (taken := taken + self._share(last)) >= 1:
                break
            batch.append(self._finished.get_nowait())
        return batch

    def close(self) -> None:
        """Cancel every request, and end a `collect` that waits."""
        self.submit(dict.fromkeys(self._running))
        self._finished.put_nowait((-1, FleetError("closed")))

    async def _run(self, id: int, request: Q) -> None:
        def report(value: R) -> None:
            self._finished.put_nowait((id, Interim(value)))

        outcome: R | FleetError
        try:
            outcome = await self._work(request, report)
        except FleetError as error:
            outcome = error
        except Exception as error:  # which the coordinator may be unable to unpickle
            logger.exception("a request failed")
            outcome = FleetError(describe(error))
        self._running.pop(id, None)
        self._finished.put_nowait((id, outcome))


async def _while_growing(size: Callable[[], int]) -> None:
    """Wait for as long as each turn of the loop adds to a batch that has room."""
    known = -1
    while known < (known := size()) < BATCH:
        await asyncio.sleep(0)
