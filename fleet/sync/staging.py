"""Every node's weight store: broadcast into them, and refill one that lacks a version."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from fleet.control.protocol import Events, Hardware, Store
from fleet.control.release import Release
from fleet.control.roster import explain
from fleet.errors import FleetError, PublishRejected
from fleet.sync.digests import fingerprint
from fleet.sync.manifest import image_bytes
from fleet.sync.transports import Parcel, Undelivered

COPY_BYTES = 64 << 20

T = TypeVar("T")


class Staging(NamedTuple):
    """Where a sender is to send, and what it may send deltas against."""

    ticket: int
    sender: str
    stores: dict[str, int]
    """By node, a number that changes when its store is replaced."""
    base: int = 0
    base_path: str | None = None
    """The version in service, on the sender's node. None unless every store holds it."""


@dataclass
class Sent:
    bytes: int = 0
    """To each node."""
    transport: str = "object_store"
    failure: str | None = None
    """Why that transport was given up for the object store."""


class Stores:
    """A store that fails is left behind, and one that dies is replaced by an empty one."""

    def __init__(self, hardware: Hardware, event: Events, deadline: float) -> None:
        self.last_failure = ""
        self._hardware, self._event, self._deadline = hardware, event, deadline
        self._stores: dict[str, Store] = {}
        self._numbers: dict[str, int] = {}
        self._opened = itertools.count()
        self._receiving: set[str] = set()

    async def check(self, nodes: set[str]) -> None:
        """Before the engines start, which can take an hour."""
        if len(await self._each(nodes, lambda _, store: store.begin(0, 0))) < len(nodes):
            raise FleetError(self.last_failure)

    async def begin(
        self, release: Release, nodes: set[str], sender: str, base: Release | None
    ) -> Staging:
        self._receiving = await self._make_room(release, nodes)
        self._require(self._receiving)
        staging = Staging(release.ticket, sender, {n: self._numbers[n] for n in self._receiving})
        if not base or any(
            self._stores.get(n) not in base.holders for n in {*staging.stores, sender}
        ):
            return staging
        path = base.holders[self._stores[sender]]
        return staging._replace(base=fingerprint(base.digests), base_path=path)

    async def write(self, release: Release, parcels: Mapping[str, Parcel], seconds: float) -> int:
        """How many stores still take part. Raises Undelivered if the transport let one down."""
        receiving = self._receiving  # a newer publish may replace it meanwhile
        undelivered: list[Undelivered] = []

        async def receive(node: str, store: Store) -> None:
            try:
                await store.receive(release.ticket, parcels[node])
            except Undelivered as error:
                undelivered.append(error)

        receiving.intersection_update(await self._each(receiving, receive, seconds))
        self._require(receiving)
        if undelivered:
            raise undelivered[0]
        return len(receiving)

    async def seal(self, release: Release, nodes: set[str]) -> dict[str, str]:
        self._require(paths := await self.images(release, nodes | self._receiving))
        return paths

    async def images(self, release: Release, nodes: set[str]) -> dict[str, str]:
        """The path of a verified image, on each node that holds one or can copy one."""

        def verify(_: str, store: Store) -> Awaitable[str]:
            return store.verify(release.ticket, release.manifest, release.digests)

        paths = await self._each(nodes & self._stores.keys(), verify)
        if nodes - paths.keys():
            sources = paths or await self._each(self._stores.keys() - nodes, verify)
            for source in [self._stores[node] for node in sources if node in self._stores][:2]:
                paths |= await self._each(
                    await self._copy(release, source, nodes - {*paths}), verify
                )
        release.holders |= {self._stores[n]: paths[n] for n in paths.keys() & self._stores.keys()}
        return paths

    def can_restore(self, release: Release) -> bool:
        return not release.ticket or not release.holders.keys().isdisjoint(self._stores.values())

    async def keep(self, release: Release | None) -> None:
        tickets = [release.ticket] if release else []
        await self._each(self._stores, lambda _, store: store.keep(tickets))

    async def _copy(self, release: Release, source: Store, nodes: set[str]) -> set[str]:
        def copy(_: str, store: Store) -> Awaitable[None]:
            return store.copy(source, release.ticket, offset, COPY_BYTES)

        nodes = await self._make_room(release, nodes)
        for offset in range(0, image_bytes(release.manifest), COPY_BYTES):  # noqa: B007
            nodes = set(await self._each(nodes, copy))
        return nodes

    async def _make_room(self, release: Release, nodes: set[str]) -> set[str]:
        size, ready = image_bytes(release.manifest), set[str]()
        for _ in range(2):  # the first call may only discover that a store is dead
            ready |= set(
                await self._each(nodes - ready, lambda _, s: s.begin(release.ticket, size))
            )
        return ready

    def _require(self, nodes: Iterable[str]) -> None:
        if not nodes:
            raise PublishRejected(f"no node took the weights: {self.last_failure}")

    async def _each(
        self,
        nodes: Iterable[str],
        call: Callable[[str, Store], Awaitable[T]],
        seconds: float | None = None,
    ) -> dict[str, T]:
        """The results of the nodes on which it succeeded."""
        results, deadline = {}, seconds or self._deadline

        async def one(node: str) -> None:
            if node not in self._stores:
                self._stores[node] = self._hardware.open_store(node)
                self._numbers[node] = next(self._opened)
            store = self._stores[node]
            try:
                results[node] = await asyncio.wait_for(call(node, store), deadline)
            except Exception as error:
                self.last_failure = explain(error, "a node's weight store", deadline)
                self._event("store_failed", node=node, reason=self.last_failure)
                if not isinstance(error, FleetError) and self._stores.get(node) is store:
                    self._stores.pop(node).kill()

        await asyncio.gather(*map(one, sorted(nodes)))
        return results
