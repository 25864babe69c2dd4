"""Admit each request to the least loaded replica, and hold requests back during a reload."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from fleet.control.member import Member
from fleet.control.roster import Roster
from fleet.status import ReplicaState

Pools = frozenset[str]


class Router:
    """A request waits only on requests ahead of it, reloads and restarts. All have deadlines."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._open = True
        self._waiting: defaultdict[Pools, deque[asyncio.Future[Member | None]]] = defaultdict(deque)
        self._last_used: dict[Member, int] = {}
        self._admitted = 0
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._idle.set()
        roster.on_change = self._dispatch

    @asynccontextmanager
    async def admit(self, pools: Pools) -> AsyncIterator[Member | None]:
        """Hold a slot on a serving replica of these pools. None if none can come back."""
        slot: asyncio.Future[Member | None] = asyncio.get_running_loop().create_future()
        self._waiting[pools].append(slot)
        self._dispatch()
        try:
            yield await slot
        finally:
            if not slot.cancelled() and (member := slot.result()):
                self._count(member, -1)
                self._dispatch()

    @contextmanager
    def closed(self) -> Iterator[None]:
        self._open = False
        try:
            yield
        finally:
            self._open = True
            self._dispatch()

    async def drained(self) -> None:
        await self._idle.wait()

    def _dispatch(self) -> None:
        for pools, queue in self._waiting.items():
            while queue and (self._open or self._roster.halted):
                members = () if self._roster.halted else self._roster
                alive = [m for m in members if m.pool in pools and m.health.may_serve]
                member = min(filter(_has_room, alive), key=self._load, default=None)
                if alive and member is None:
                    break
                if not (slot := queue.popleft()).cancelled():
                    slot.set_result(member)
                    if member:
                        self._admitted += 1
                        self._last_used[member] = self._admitted
                        self._count(member, +1)

    def _load(self, member: Member) -> tuple[float, int]:
        """Ties go to the replica that has waited longest, so that light traffic tests them all."""
        return member.in_flight / member.engine.capacity, self._last_used.get(member, 0)

    def _count(self, member: Member, change: int) -> None:
        member.in_flight += change
        self._in_flight += change
        if self._in_flight:
            self._idle.clear()
        else:
            self._idle.set()


def _has_room(member: Member) -> bool:
    return member.state is ReplicaState.SERVING and member.in_flight < member.engine.capacity
