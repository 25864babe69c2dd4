"""Admit each request to a replica that has its prefix cached, or else to the least loaded one."""

import asyncio
import heapq
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from fleet.control.member import Member
from fleet.control.roster import Roster
from fleet.types import ReplicaState

Pools = frozenset[str]
Slot = asyncio.Future[Member | None]
Waiting = tuple[int, Slot, Sequence[int]]
"""When it came, its slot, and its prefixes."""

OVERLOAD = 1.125
"""How far beyond its fair share, or its capacity, a replica is loaded for the sake of its cache."""
REMEMBERED = 1 << 16


@dataclass
class Lane:
    """One pool's serving replicas, by load."""

    stamps: dict[Member, int] = field(default_factory=dict)
    """When each one's load last changed. Entries of the heap with an older stamp are void."""
    heap: list[tuple[float, int, Member]] = field(default_factory=list)
    in_flight: int = 0

    def update(self, member: Member, stamp: int) -> None:
        if member.state is not ReplicaState.SERVING:
            self.stamps.pop(member, None)
            return
        self.stamps[member] = stamp
        if (load := member.in_flight / member.engine.capacity) < 1:
            # Ties go to the one that has waited longest, so that light traffic tests them all.
            heapq.heappush(self.heap, (load, stamp, member))
        if len(self.heap) > 4 * len(self.stamps):
            self.heap = sorted(e for e in self.heap if self.stamps.get(e[2]) == e[1])

    def lightest(self) -> list[tuple[float, int, Member]]:
        while self.heap and self.stamps.get(self.heap[0][2]) != self.heap[0][1]:
            heapq.heappop(self.heap)
        return self.heap[:1]


class Router:
    """A request waits only on requests ahead of it, reloads and restarts. All have deadlines."""

    def __init__(self, roster: Roster, on_busy: Callable[[float], None]) -> None:
        """`on_busy` is told the length of each spell in which a request was in flight."""
        self._roster, self._on_busy = roster, on_busy
        self._lanes: defaultdict[str, Lane] = defaultdict(Lane)
        self._waiting: defaultdict[Pools, deque[Waiting]] = defaultdict(deque)
        self._homes: OrderedDict[int, Member] = OrderedDict()
        self._stamps = itertools.count()
        self._open, self._due = True, False
        self._in_flight, self._busy_since = 0, 0.0
        roster.on_change = self._update

    @asynccontextmanager
    async def admit(
        self, pools: Pools, prefixes: Sequence[int] = (), *, first: bool = False
    ) -> AsyncIterator[Member | None]:
        """Hold a slot on a serving replica of these pools. None if none can come back."""
        slot: Slot = asyncio.get_running_loop().create_future()
        if first:
            self._waiting[pools].appendleft((0, slot, prefixes))
        else:
            self._waiting[pools].append((next(self._stamps), slot, prefixes))
        self._update(None)
        try:
            yield await slot
        finally:
            if not slot.cancelled() and (member := slot.result()):
                self._count(member, -1)

    @contextmanager
    def closed(self) -> Iterator[None]:
        """For a change of version, which no cache outlives."""
        self._open = False
        try:
            yield
        finally:
            self._open = True
            self._homes.clear()
            self._update(None)

    def _update(self, member: Member | None) -> None:
        if member:
            self._lanes[member.pool].update(member, next(self._stamps))
        if not self._due:  # once enough of a call has queued to tell a fair share
            self._due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """The oldest request first, among those whose pools have room."""
        movable = {pools: queue for pools, queue in self._waiting.items() if queue}
        while movable and (self._open or self._roster.halted):
            pools, queue = min(movable.items(), key=lambda item: item[1][0][0])
            (_, slot, prefixes), lanes = queue[0], [self._lanes[pool] for pool in pools]
            member = None if self._roster.halted else self._choose(lanes, prefixes, len(queue))
            blocked = not (member or slot.cancelled()) and self._roster.may_serve(pools)
            if not blocked and not queue.popleft()[1].cancelled():
                slot.set_result(member)
                if member:
                    self._count(member, +1)
                    self._remember(member, prefixes)
            if blocked or not queue:
                del movable[pools]
        self._due = False

    def _choose(self, lanes: list[Lane], prefixes: Sequence[int], waiting: int) -> Member | None:
        home = next((self._homes[key] for key in prefixes if key in self._homes), None)
        if home and any(home in lane.stamps for lane in lanes):
            demand = waiting + sum(lane.in_flight for lane in lanes)
            share = min(demand / sum(len(lane.stamps) for lane in lanes), home.engine.capacity)
            if home.in_flight < max(1, round(OVERLOAD * share)):
                return home
        entries = [entry for lane in lanes for entry in lane.lightest()]
        return min(entries)[2] if entries else None

    def _remember(self, member: Member, prefixes: Sequence[int]) -> None:
        for longest in prefixes[:1]:
            self._homes[longest] = member
            self._homes.move_to_end(longest)
        if len(self._homes) > REMEMBERED:
            self._homes.popitem(last=False)

    def _count(self, member: Member, change: int) -> None:
        now = asyncio.get_running_loop().time()
        if not self._in_flight:
            self._busy_since = now
        self._in_flight += change
        if not self._in_flight:
            self._on_busy(now - self._busy_since)
        self._lanes[member.pool].in_flight += change
        member.in_flight += change
        (member.idle.clear if member.in_flight else member.idle.set)()
        self._update(member)
