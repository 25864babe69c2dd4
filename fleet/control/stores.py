"""Every node's weight store: broadcast into them, and refill one that lacks a version."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from fleet.control.protocol import Events, Hardware, Store
from fleet.control.release import Release
from fleet.control.roster import explain
from fleet.errors import FleetError, PublishRejected
from fleet.weights.buckets import Bucket
from fleet.weights.manifest import image_bytes

COPY_BYTES = 64 << 20

T = TypeVar("T")


class Stores:
    """A store that fails is left behind, and one that dies is replaced by an empty one."""

    def __init__(self, hardware: Hardware, event: Events, deadline: float) -> None:
        self.last_failure = ""
        self._hardware, self._event, self._deadline = hardware, event, deadline
        self._stores: dict[str, Store] = {}
        self._receiving: set[str] = set()

    async def check(self, nodes: set[str]) -> None:
        """Before the engines start, which can take an hour."""
        if len(await self._each(nodes, lambda store: store.begin(0, 0))) < len(nodes):
            raise FleetError(self.last_failure)

    async def begin(self, release: Release, nodes: set[str]) -> None:
        self._receiving = await self._make_room(release, nodes)
        self._require(self._receiving)

    async def write(self, release: Release, bucket: Bucket) -> None:
        receiving = self._receiving  # a newer publish may replace it meanwhile
        written = await self._each(receiving, lambda store: store.write(release.ticket, bucket))
        receiving &= written.keys()
        self._require(receiving)

    async def seal(self, release: Release, nodes: set[str]) -> dict[str, str]:
        self._require(paths := await self.images(release, nodes | self._receiving))
        return paths

    async def images(self, release: Release, nodes: set[str]) -> dict[str, str]:
        """The path of a verified image, on each node that holds one or can copy one."""

        def verify(store: Store) -> Awaitable[str]:
            return store.verify(release.ticket, release.manifest, release.digests)

        paths = await self._each(nodes & self._stores.keys(), verify)
        if lacking := nodes - paths.keys():
            sources = paths or await self._each(self._stores.keys() - nodes, verify)
            if source := next((self._stores.get(node) for node in sources), None):
                lacking = await self._make_room(release, lacking)
                for offset in range(0, image_bytes(release.manifest), COPY_BYTES):
                    lacking = await self._copy(source, lacking, release.ticket, offset)
                paths |= await self._each(lacking, verify)
        release.holders |= {store for node, store in self._stores.items() if node in paths}
        return paths

    def can_restore(self, release: Release) -> bool:
        return not release.ticket or not release.holders.isdisjoint(self._stores.values())

    async def keep(self, release: Release | None) -> None:
        tickets = [release.ticket] if release else []
        await self._each(self._stores, lambda store: store.keep(tickets))

    async def _copy(self, source: Store, nodes: set[str], ticket: int, offset: int) -> set[str]:
        return set(await self._each(nodes, lambda to: to.copy(source, ticket, offset, COPY_BYTES)))

    async def _make_room(self, release: Release, nodes: set[str]) -> set[str]:
        nbytes, ready = image_bytes(release.manifest), set[str]()
        for _ in range(2):  # the first call may only discover that a store is dead
            ready |= set(await self._each(nodes - ready, lambda s: s.begin(release.ticket, nbytes)))
        return ready

    def _require(self, nodes: Iterable[str]) -> None:
        if not nodes:
            raise PublishRejected(f"no node took the weights: {self.last_failure}")

    async def _each(
        self, nodes: Iterable[str], call: Callable[[Store], Awaitable[T]]
    ) -> dict[str, T]:
        """The results of the nodes on which it succeeded."""
        results = {}

        async def one(node: str) -> None:
            if node not in self._stores:
                self._stores[node] = self._hardware.open_store(node)
            store = self._stores[node]
            try:
                results[node] = await asyncio.wait_for(call(store), self._deadline)
            except Exception as error:
                self.last_failure = explain(error, "a node's weight store", self._deadline)
                self._event("store_failed", node=node, reason=self.last_failure)
                if not isinstance(error, FleetError) and self._stores.get(node) is store:
                    self._stores.pop(node).kill()

        await asyncio.gather(*map(one, sorted(nodes)))
        return results
