"""Colocation: the replicas sleep for the trainer's turn, and wake when they are next needed.

To wake is to reload. So a replica that slept serves again only once it has passed every check.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from fleet.control.health import LOADABLE, Event
from fleet.control.replicas import Replica, ReplicaLost, ReplicaSet
from fleet.control.versions import Versions
from fleet.errors import FleetError
from fleet.inflight import InFlight
from fleet.types import ReplicaState

TRAINERS_TURN = "the replicas sleep until the trainer's turn ends, with its block or at a publish"


class Turns:
    def __init__(self, replicas: ReplicaSet, versions: Versions) -> None:
        self._replicas, self._versions = replicas, versions
        self._trainers: set[str] = set()
        """Those that have the turn or wait for it, as each rank of one trainer does."""
        self._lapses: dict[str, asyncio.TimerHandle] = {}
        self.calls = InFlight()
        self._beginning = asyncio.Lock()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """For work that needs the replicas. To wait out the turn might deadlock its own trainer."""
        if self._trainers:
            raise FleetError(TRAINERS_TURN)
        if self._replicas.config.colocate:
            for replica in self._replicas.having(ReplicaState.ASLEEP):
                self._replicas.report(replica, Event.OUTDATED)
        with self.calls.one():
            yield

    async def begin(self, trainer: str) -> bool:
        """Returns once the calls in progress have ended, and no replica holds its GPUs' memory.

        It returns False if the turn has ended meanwhile.
        """
        self._trainers.add(trainer)
        replicas, began = self._replicas, time.monotonic()
        async with self._beginning:
            while trainer in self._trainers and replicas.may_start.is_set():
                replicas.check()
                await self.calls.until_idle()
                await replicas.until(lambda: all(r.state in LOADABLE for r in self._awake()))
                async with self._versions.lock:
                    if self.calls.count or trainer not in self._trainers:  # one has given up
                        continue
                    if not self._awake():
                        replicas.may_start.clear()
                        replicas.run.event("slept", seconds=time.monotonic() - began)
                    await self._put_to_sleep([r for r in self._awake() if r.state in LOADABLE])
        return trainer in self._trainers

    def renew(self, trainer: str) -> None:
        """A sign of life. Without the next, its turn or its wait for one ends."""
        if lapse := self._lapses.get(trainer):
            lapse.cancel()
        seconds = self._replicas.config.timeouts.stall
        self._lapses[trainer] = asyncio.get_running_loop().call_later(seconds, self._lapse, trainer)

    def _lapse(self, trainer: str) -> None:
        if trainer in self._trainers:
            self._replicas.run.event("turn_lapsed", reason="the trainer gave no sign of life")
        self.end(trainer)

    def end(self, trainer: str) -> None:
        if lapse := self._lapses.pop(trainer, None):
            lapse.cancel()
        self._trainers.discard(trainer)
        if not self._trainers:
            self._replicas.may_start.set()

    def end_for_a_publish(self) -> None:
        if not self._replicas.may_start.is_set():
            self._trainers.clear()
            self._replicas.may_start.set()

    def _awake(self) -> list[Replica]:
        return [r for r in self._replicas if r.state is not ReplicaState.ASLEEP and not r.released]

    async def _put_to_sleep(self, replicas: list[Replica]) -> None:
        """One that cannot sleep is restarted, which frees its memory, and then tries again."""
        for replica in replicas:
            self._replicas.report(replica, Event.SLEEPING)
        await asyncio.gather(*map(self._sleep, replicas))

    async def _sleep(self, replica: Replica) -> None:
        epoch = replica.epoch
        await self._replicas.drain(replica, self._versions.current.number)  # of cancelled requests
        if replica.epoch == epoch:
            replica.version = None
            with suppress(ReplicaLost):  # its health says what comes next
                await self._replicas.call_in_steps(replica, "falling asleep", replica.engine.sleep)
