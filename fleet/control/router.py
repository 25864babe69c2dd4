"""Admit each request to a replica that has its prefix cached, or else to the least loaded one."""

import asyncio
import heapq
import itertools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

import xxhash

from fleet.control.replicas import Replica, ReplicaSet
from fleet.packed import WIDTH
from fleet.types import ReplicaState

Pools = frozenset[str]
Slot = asyncio.Future[Replica | None]
Waiting = tuple[int, Slot, Sequence[int], bool]
"""When it came, its slot, its prefixes, and whether it must go where those did."""

OVERLOAD = 1.125
"""How far beyond its fair share, or its capacity, a replica is loaded for the sake of its cache."""
REMEMBERED_PREFIXES = 1 << 16
BLOCK = 32
ADMITTED_AT_ONCE = 16  # they all begin in one turn of the loop


def prefix_keys(prompt: bytes, images: Sequence[bytes] = ()) -> list[int]:
    """A hash for each run of whole blocks from the start of a prompt, the longest first.

    The router remembers only a prompt's longest. So a conversation's next turn finds the last, and
    prompts that merely share a system message do not crowd together.
    """
    state, keys, size = xxhash.xxh3_64(), [], WIDTH * BLOCK
    for image in images:  # whose tokens are the same for any other of its size
        state.update(image)
    for start in range(0, max(1, len(prompt) - size + 1), size):
        state.update(prompt[start : start + size])
        keys.append(state.intdigest())
    return keys[::-1]


@dataclass
class PoolLoad:
    """One pool's serving replicas, by load."""

    stamps: dict[Replica, int] = field(default_factory=dict)
    """When each one's load last changed. Entries of the heap with an older stamp are void."""
    heap: list[tuple[float, int, Replica]] = field(default_factory=list)
    in_flight: int = 0

    def update(self, replica: Replica, stamp: int, *, set_aside: bool) -> None:
        if set_aside or replica.state is not ReplicaState.SERVING:
            self.stamps.pop(replica, None)
            return
        self.stamps[replica] = stamp
        if (load := replica.in_flight / replica.capacity) < 1:
            # Ties go to the one that has waited longest, so that light traffic tests them all.
            heapq.heappush(self.heap, (load, stamp, replica))
        if len(self.heap) > 4 * len(self.stamps):
            self.heap = sorted(e for e in self.heap if self.stamps.get(e[2]) == e[1])

    def lightest(self) -> list[tuple[float, int, Replica]]:
        while self.heap and self.stamps.get(self.heap[0][2]) != self.heap[0][1]:
            heapq.heappop(self.heap)
        return self.heap[:1]


@dataclass
class SetAside:
    """A replica that takes only one owner's requests."""

    queue: tuple[Pools, object]
    has_emptied: bool = False


class Router:
    """A request waits only on requests ahead of it, reloads and restarts. All have deadlines."""

    def __init__(self, replicas: ReplicaSet, on_busy: Callable[[float, str | None], None]) -> None:
        """`on_busy` is told how long each spell was in which a replica, or any, had a request."""
        self._replicas, self._on_busy = replicas, on_busy
        self._loads: defaultdict[str, PoolLoad] = defaultdict(PoolLoad)
        self.coming = Counter[Pools]()
        """Requests of a call that have yet to ask for a slot."""
        self._waiting = defaultdict[tuple[Pools, object], deque[Waiting]](deque)
        self._set_aside: dict[Replica, SetAside] = {}
        self._cached_on: OrderedDict[int, Replica] = OrderedDict()
        self._stamps = itertools.count()
        self._open, self._dispatch_due = True, False
        self._in_flight, self._busy_since = 0, dict[str | None, float]()
        replicas.on_change = self._update

    @asynccontextmanager
    async def admit(
        self,
        pools: Pools,
        prefixes: Sequence[int] = (),
        *,
        first: bool = False,
        together: bool = False,
        alone: object = None,
    ) -> AsyncIterator[Replica | None]:
        """Hold a slot on a serving replica of these pools. None if none can come back.

        With `together`, it joins the last request with its prefix, however loaded their replica is.
        Requests that pass the same object as `alone` have a replica to themselves.
        """
        slot: Slot = asyncio.get_running_loop().create_future()
        if first:
            self._waiting[pools, alone].appendleft((0, slot, prefixes, together))
        else:
            self._waiting[pools, alone].append((next(self._stamps), slot, prefixes, together))
        self._update(None)
        try:
            yield await slot
        finally:
            if not slot.cancelled() and (replica := slot.result()):
                self._count(replica, -1)
            self._update(None)

    def queued(self) -> int:
        """The requests that wait for a slot on one of the policy's replicas."""
        policy = self._replicas.config.policy_pools.keys()
        return sum(len(queue) for (pools, _), queue in self._waiting.items() if pools <= policy)

    @contextmanager
    def closed(self) -> Iterator[None]:
        """For a change of version, which no cache outlives."""
        self._open = False
        try:
            yield
        finally:
            self._open = True
            self._cached_on.clear()
            self._update(None)

    def _update(self, replica: Replica | None) -> None:
        if replica:
            if replica.state is not ReplicaState.SERVING:
                self._set_aside.pop(replica, None)
            set_aside = replica in self._set_aside
            self._loads[replica.pool].update(replica, next(self._stamps), set_aside=set_aside)
        if not self._dispatch_due:  # once enough of a call has queued to tell a fair share
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """The oldest request first, among those whose pools have room."""
        self._release_the_unneeded()
        movable, most = dict(self._waiting), self._in_flight + ADMITTED_AT_ONCE
        while movable and (self._open or self._replicas.halted) and self._in_flight < most:
            key, queue = min(movable.items(), key=lambda item: item[1][0][0])
            (pools, alone), (_, slot, prefixes, together), replica = key, queue[0], None
            if not (slot.cancelled() or self._replicas.halted):
                replica = (
                    self._choose_alone(key) if alone else self._choose(key, prefixes, together)
                )
            blocked = not (replica or slot.cancelled()) and self._replicas.may_serve(pools)
            if not blocked and not queue.popleft()[1].cancelled():
                slot.set_result(replica)
                if replica:
                    self._count(replica, +1)
                    self._remember(replica, prefixes)
            if blocked or not queue:
                del movable[key]
            if not queue:
                del self._waiting[key]
        self._dispatch_due = False
        if self._in_flight == most:
            self._update(None)

    def _choose(
        self, queue: tuple[Pools, object], prefixes: Sequence[int], together: bool
    ) -> Replica | None:
        loads = [self._loads[pool] for pool in queue[0]]
        cached = next((self._cached_on[key] for key in prefixes if key in self._cached_on), None)
        if cached and any(cached in load.stamps for load in loads):
            waiting = len(self._waiting[queue]) + self.coming[queue[0]]
            demand = waiting + sum(load.in_flight for load in loads)
            share = min(demand / sum(len(load.stamps) for load in loads), cached.capacity)
            if together or cached.in_flight < max(1, round(OVERLOAD * share)):
                return cached
        entries = [entry for load in loads for entry in load.lightest()]
        return min(entries)[2] if entries else None

    def _choose_alone(self, queue: tuple[Pools, object]) -> Replica | None:
        replica = next((r for r, aside in self._set_aside.items() if aside.queue == queue), None)
        if not replica:
            serving = [replica for pool in queue[0] for replica in self._loads[pool].stamps]
            if sum(aside.pool in queue[0] for aside in self._set_aside) >= len(serving):
                return None  # about half stay for the other requests
            replica = min(serving, key=lambda one: one.in_flight)
            self._set_aside[replica] = SetAside(queue)
            self._update(replica)
        aside = self._set_aside[replica]
        aside.has_emptied |= not replica.in_flight
        return replica if aside.has_emptied and replica.in_flight < replica.capacity else None

    def _release_the_unneeded(self) -> None:
        for replica, aside in [*self._set_aside.items()]:
            waiting = any(not one[1].cancelled() for one in self._waiting.get(aside.queue, ()))
            if not (waiting or (aside.has_emptied and replica.in_flight)):
                del self._set_aside[replica]
                self._update(replica)

    def _remember(self, replica: Replica, prefixes: Sequence[int]) -> None:
        for longest in prefixes[:1]:
            self._cached_on[longest] = replica
            self._cached_on.move_to_end(longest)
        if len(self._cached_on) > REMEMBERED_PREFIXES:
            self._cached_on.popitem(last=False)

    def _count(self, replica: Replica, change: int) -> None:
        now = asyncio.get_running_loop().time()
        for name, before in (None, self._in_flight), (replica.name, replica.in_flight):
            if not before:
                self._busy_since[name] = now
            elif not before + change:
                self._on_busy(now - self._busy_since.pop(name), name)
        self._in_flight += change
        self._loads[replica.pool].in_flight += change
        replica.in_flight += change
        (replica.idle.clear if replica.in_flight else replica.idle.set)()
        self._update(replica)
