"""The coordinator's side of staging: fill each node's store, and refill one from another."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from fleet.errors import FleetError, PublishRejected, explain
from fleet.runs.writer import RunWriter
from fleet.sync.digests import Digests, fingerprint
from fleet.sync.manifest import Manifest, image_bytes
from fleet.sync.transports import BucketRef, TransportError

COPY_BYTES = 64 << 20

T = TypeVar("T")


class Store(Protocol):
    """A node's WeightStore. Any exception but FleetError means that it has lost what it held."""

    async def begin(self, publish_id: int, nbytes: int) -> None: ...
    async def receive(self, publish_id: int, ref: BucketRef) -> None: ...
    async def copy(self, peer: Any, publish_id: int, offset: int, length: int) -> None: ...
    async def verify(self, publish_id: int, manifest: Manifest, digests: Digests) -> str: ...
    async def keep(self, publish_ids: list[int]) -> None: ...
    def kill(self) -> None: ...


@dataclass(eq=False)
class StoredWeights:
    """The weights of one publish, as the stores hold them."""

    publish_id: int
    manifest: Manifest
    digests: Digests = field(default_factory=dict)
    paths: dict[Store, str] = field(default_factory=dict)
    """Of the image, in each store that has verified it."""


class Staging(NamedTuple):
    """Where a sender is to send, and what it may send deltas against."""

    publish_id: int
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

    def __init__(self, open_store: Callable[[str], Store], run: RunWriter, deadline: float) -> None:
        self.last_failure = ""
        self._open_store, self._run, self._deadline = open_store, run, deadline
        self._stores: dict[str, Store] = {}
        self._numbers: dict[str, int] = {}
        self._opened = itertools.count()
        self._receiving: set[str] = set()

    async def check(self, nodes: set[str]) -> None:
        """Before the engines start, which can take an hour."""
        if len(await self._each(nodes, lambda _, store: store.begin(0, 0))) < len(nodes):
            raise FleetError(self.last_failure)

    async def begin(
        self, weights: StoredWeights, nodes: set[str], sender: str, base: StoredWeights | None
    ) -> Staging:
        self._receiving = await self._make_room(weights, nodes)
        self._require(self._receiving)
        numbers = {node: self._numbers[node] for node in self._receiving}
        staging = Staging(weights.publish_id, sender, numbers)
        if not base or any(self._stores.get(n) not in base.paths for n in {*numbers, sender}):
            return staging
        path = base.paths[self._stores[sender]]
        return staging._replace(base=fingerprint(base.digests), base_path=path)

    async def write(
        self, weights: StoredWeights, refs: Mapping[str, BucketRef], seconds: float
    ) -> int:
        """How many stores still take part. Raises TransportError if the transport let one down."""
        receiving = self._receiving  # a newer publish may replace it meanwhile
        failures: list[TransportError] = []

        async def receive(node: str, store: Store) -> None:
            try:
                await store.receive(weights.publish_id, refs[node])
            except TransportError as error:
                failures.append(error)

        receiving.intersection_update(await self._each(receiving, receive, seconds))
        self._require(receiving)
        if failures:
            raise failures[0]
        return len(receiving)

    async def seal(self, weights: StoredWeights, nodes: set[str]) -> dict[str, str]:
        self._require(paths := await self.images(weights, nodes | self._receiving))
        return paths

    async def images(self, weights: StoredWeights, nodes: set[str]) -> dict[str, str]:
        """The path of a verified image, on each node that holds one or can copy one."""

        def verify(_: str, store: Store) -> Awaitable[str]:
            return store.verify(weights.publish_id, weights.manifest, weights.digests)

        paths = await self._each(nodes & self._stores.keys(), verify)
        if nodes - paths.keys():
            sources = paths or await self._each(self._stores.keys() - nodes, verify)
            for source in [self._stores[node] for node in sources if node in self._stores][:2]:
                copied = await self._copy(weights, source, nodes - {*paths})
                paths |= await self._each(copied, verify)
        weights.paths |= {self._stores[n]: paths[n] for n in paths.keys() & self._stores.keys()}
        return paths

    def holds(self, weights: StoredWeights) -> bool:
        return not weights.paths.keys().isdisjoint(self._stores.values())

    async def keep(self, weights: StoredWeights | None) -> None:
        publish_ids = [weights.publish_id] if weights else []
        await self._each(self._stores, lambda _, store: store.keep(publish_ids))

    async def _copy(self, weights: StoredWeights, source: Store, nodes: set[str]) -> set[str]:
        def copy(_: str, store: Store) -> Awaitable[None]:
            return store.copy(source, weights.publish_id, offset, COPY_BYTES)

        nodes = await self._make_room(weights, nodes)
        for offset in range(0, image_bytes(weights.manifest), COPY_BYTES):  # noqa: B007
            nodes = set(await self._each(nodes, copy))
        return nodes

    async def _make_room(self, weights: StoredWeights, nodes: set[str]) -> set[str]:
        publish_id, size, ready = weights.publish_id, image_bytes(weights.manifest), set[str]()
        for _ in range(2):  # the first call may only discover that a store is dead
            ready.update(await self._each(nodes - ready, lambda _, s: s.begin(publish_id, size)))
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
                self._stores[node] = self._open_store(node)
                self._numbers[node] = next(self._opened)
            store = self._stores[node]
            try:
                results[node] = await asyncio.wait_for(call(node, store), deadline)
            except Exception as error:
                self.last_failure = explain(error, "a node's weight store", deadline)
                self._run.event("store_failed", node=node, reason=self.last_failure)
                if not isinstance(error, FleetError) and self._stores.get(node) is store:
                    self._stores.pop(node).kill()

        await asyncio.gather(*map(one, sorted(nodes)))
        return results
