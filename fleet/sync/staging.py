"""The coordinator's side of staging: fill each node's store, and refill one from the others."""

import asyncio
import itertools
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from fleet.errors import FleetError, PublishRejected, explain
from fleet.runs.writer import RunWriter
from fleet.sync.checksum import Sums
from fleet.sync.layout import Layout, Mask, Need, Shares, Spans, joined
from fleet.sync.transports import BucketRef, TransportError

COPY_BYTES = 64 << 20
PING_EVERY_SECONDS = 2.0

T = TypeVar("T")
Needs = Mapping[str, Need]
"""By node."""


class Store(Protocol):
    """A node's WeightStore. Any exception but FleetError means that it has lost what it held."""

    async def begin(self, publish_id: int, nbytes: int) -> None: ...
    async def receive(self, publish_id: int, ref: BucketRef) -> None: ...
    async def copy(self, peer: Any, publish_id: int, spans: Spans) -> None: ...
    async def seal(self, publish_id: int, spans: Spans) -> tuple[str, Sums]: ...
    async def keep(self, publish_id: int | None) -> None: ...
    async def ping(self) -> None: ...
    def kill(self) -> None: ...


class Origin(NamedTuple):
    """One rank of the trainer."""

    node: str
    shards: int | None = None
    """A number that changes if its shards do. None if it holds the whole model."""
    adapter_only: bool = False


class Held(NamedTuple):
    path: str
    need: Need


@dataclass(eq=False)
class StoredWeights:
    """The weights of one publish, as the stores hold them."""

    publish_id: int
    layout: Layout
    origins: list[Origin]
    sums: Sums = field(default_factory=lambda: np.zeros(0, np.uint64))
    """Of each cell."""
    held: dict[Store, Held] = field(default_factory=dict)
    """What each store has verified."""
    bases: set[Store] = field(default_factory=set)
    """The stores that took all that was sent to them, and so hold their own node's shards."""


class Staging(NamedTuple):
    """Where the trainer's ranks are to send, and what they may send deltas against."""

    publish_id: int
    senders: int
    stores: dict[str, int]
    """By node, a number that changes when its store is replaced."""
    needs: list[tuple[list[str], Mask]]
    """Nodes, and the cells that they need."""
    base: int = 0
    base_bytes: int = 0
    """How much of the image in service has the layout of the new one."""
    base_paths: Mapping[str, str] = {}
    """Of that image, on the senders' nodes. Empty unless every store holds it."""


@dataclass
class Sent:
    """By one rank of the trainer."""

    read: int = 0
    bytes: int = 0
    received: Counter[str] = field(default_factory=Counter)
    """How many of those bytes went to each node."""
    gathered: set[str] = field(default_factory=set)
    """Patterns for the tensors that the ranks had to gather."""
    transport: str = "object_store"
    failure: str | None = None
    """Why that transport was given up for the object store."""


class Cells(NamedTuple):
    """Those that a node needs."""

    mask: Mask
    numbers: Any
    """By their offsets."""
    spans: Spans
    """Of the runs of cells that lie together."""
    firsts: Any
    """Where each run begins among the numbers."""


class Stores:
    """A store that fails is left behind, and one that dies is replaced by an empty one."""

    def __init__(
        self,
        open_store: Callable[[str], Store],
        shares: Shares,
        run: RunWriter,
        deadline: float,
        stall: float,
    ) -> None:
        """A call may take until the `deadline`, while its store answers pings within `stall`."""
        self.last_failure = ""
        self._open_store, self._shares = open_store, shares
        self._run, self._deadline, self._stall = run, deadline, stall
        self._started: set[str] = set()
        """The nodes whose stores have answered once."""
        # For Kimi K3 these take a pass over millions of cells.
        self._cells = lru_cache(maxsize=16)(self._cells_of)
        self._stores: dict[str, Store] = {}
        self._numbers: dict[str, int] = {}
        self._opened = itertools.count()
        self._receiving: dict[str, Need] = {}
        self._base: StoredWeights | None = None

    async def check(self, nodes: set[str]) -> None:
        """Before the engines start, which can take an hour."""
        if len(await self._each(nodes, lambda _, store: store.begin(0, 0))) < len(nodes):
            raise FleetError(self.last_failure)

    async def begin(
        self, weights: StoredWeights, needs: Needs, base: StoredWeights | None, *, deltas: bool
    ) -> Staging:
        """With `deltas`, a sender's node keeps what that sends, as the base of its next delta."""
        needs, self._base = dict(needs), base
        for node, shards, _ in weights.origins if deltas else ():
            needs[node] = Need(self._shares.ids) if shards is None else needs.get(node, Need())
        self._receiving = {node: needs[node] for node in await self._make_room(weights, needs)}
        self._require(self._receiving)
        wanted = [(nodes, self._mask(weights, need)) for need, nodes in _groups(self._receiving)]
        numbers = {node: self._numbers[node] for node in self._receiving}
        staging = Staging(weights.publish_id, len(weights.origins), numbers, wanted)
        if not (deltas and base and (paths := self._bases(weights, base))):
            return staging
        alike = base.layout if base.layout.id == weights.layout.id else self._shares.layout
        assert alike
        return staging._replace(base=base.publish_id, base_bytes=alike.nbytes, base_paths=paths)

    async def write(
        self, weights: StoredWeights, refs: Mapping[str, BucketRef], seconds: float
    ) -> int:
        """How many stores took it. Raises TransportError if the transport let one down."""
        receiving = self._receiving  # a newer publish may replace it meanwhile
        failures: list[TransportError] = []

        async def receive(node: str, store: Store) -> None:
            try:
                await store.receive(weights.publish_id, refs[node])
            except TransportError as error:
                failures.append(error)

        took = await self._each(asked := refs.keys() & receiving, receive, seconds)
        for node in asked - took.keys():
            receiving.pop(node, None)
        self._require(receiving)
        if failures:
            raise failures[0]
        return len(took)

    async def seal(self, weights: StoredWeights, needs: Needs) -> dict[str, Held]:
        weights.bases = {self._stores[node] for node in self._receiving if node in self._stores}
        nodes = needs.keys() | self._receiving
        both = {n: needs.get(n, Need()) | self._receiving.get(n, Need()) for n in nodes}
        images = await self.images(weights, both)
        if self._base and not images.keys() >= self._receiving.keys():
            self._base.bases.clear()  # no checksum covers a shard that only a sender's node keeps
        self._require([node for node in images if both[node]])
        return images

    async def images(self, weights: StoredWeights, needs: Needs) -> dict[str, Held]:
        """Turn these nodes' stores to a version. Returns those that are then verified.

        A store that lacks some cells, or holds them damaged, copies them from the others.
        """
        masks = {need: self._mask(weights, need) for need in set(needs.values())}
        lacking = {node: masks[need] for node, need in needs.items()}
        opened = {node: needs[node] for node in needs.keys() & self._stores.keys()}
        for node in list(opened):  # one whose node has new ranks keeps what it has, and gets more
            if (held := weights.held.get(self._stores[node])) and not held.need >= needs[node]:
                lacking[node] = lacking[node] & ~self._mask(weights, held.need)
                if lacking[node].any():
                    del opened[node]
        images = await self._verify(weights, opened, lacking)
        for source in sorted(self._stores, key=lambda node: node not in images):
            if lacking and (filled := await self._refill(weights, source, lacking)):
                images |= await self._verify(weights, {n: needs[n] for n in filled}, lacking)
        return images

    def holds(self, weights: StoredWeights, needs: Needs) -> bool:
        """Whether the stores, between them, have all that these nodes need."""
        alive = weights.held.keys() & self._stores.values()
        held = Need().union(*(weights.held[store].need for store in alive))
        return held >= Need().union(*needs.values())

    async def keep(self, weights: StoredWeights | None) -> None:
        await self._each(self._stores, lambda _, s: s.keep(weights.publish_id if weights else None))
        self._receiving, self._base = {}, None

    def free(self, weights: StoredWeights | None, used: Collection[str]) -> None:
        """End the other nodes' stores, but for a sender's, and the last with some share."""
        held = weights.held if weights else {}
        senders = [origin.node for origin in weights.origins] if weights else []
        kept = {*used, *self._receiving, *senders} & self._stores.keys()
        shares = Need().union(*(held[s].need for n in kept if (s := self._stores[n]) in held))
        for node in sorted(self._stores.keys() - kept):
            if (own := held.get(self._stores[node])) and not own.need <= shares:
                shares |= own.need
            else:
                held.pop(self._stores[node], None)
                self._end(node)

    def _bases(self, weights: StoredWeights, base: StoredWeights) -> dict[str, str]:
        """The senders' images of `base`, if they have its bytes and so has every store."""
        old, new = base.layout, weights.layout
        if old != new and not (old.has_base and new.has_base):  # no tensor lies where it did
            return {}
        held = {node: base.held.get(self._stores[node]) for node in self._receiving}
        if any(not one or not one.need >= self._receiving[node] for node, one in held.items()):
            return {}
        if weights.origins[0].shards is not None:
            own = {self._stores.get(origin.node) for origin in weights.origins}
            if weights.origins != base.origins or not own <= base.bases:
                return {}
        return {node: one.path for node, *_ in weights.origins if (one := held.get(node))}

    async def _verify(
        self, weights: StoredWeights, needs: Needs, lacking: dict[str, Mask]
    ) -> dict[str, Held]:
        """Returns the nodes whose images are right. `lacking` gets the others' wrong cells."""
        layout, expected = weights.layout, dict[Need, tuple[Any, Spans, Sums]]()
        for need in set(needs.values()):  # cells that lie together are summed together
            _, cells, spans, firsts = self._cells(need, layout)
            expected[need] = cells, spans, np.add.reduceat(weights.sums[cells], firsts)

        async def verify(node: str, store: Store) -> Held:
            cells, spans, sums = expected[needs[node]]
            before = weights.held.pop(store, None)
            path, found = await store.seal(weights.publish_id, spans)
            if not np.array_equal(found, sums):
                _, found = await store.seal(weights.publish_id, layout.spans[cells])
                wrong = cells[found != weights.sums[cells]]
                lacking[node] = np.isin(np.arange(len(layout.spans)), wrong)
                name = layout.name_of(wrong.min()) if len(wrong) else "its image"
                raise FleetError(f"the bytes of {name} differ from those that were sent")
            weights.held[store] = Held(path, needs[node] | (before.need if before else Need()))
            lacking.pop(node, None)
            return weights.held[store]

        return await self._each(needs, verify)

    async def _refill(
        self, weights: StoredWeights, source: str, lacking: dict[str, Mask]
    ) -> list[str]:
        """Copy what one store has to those that lack it. Returns those that then lack nothing."""
        if not ((peer := self._stores.get(source)) and (held := weights.held.get(peer))):
            return []
        layout, offered = weights.layout, self._mask(weights, held.need)
        wanted = {node: cells for node in lacking if (cells := lacking[node] & offered).any()}
        if not (wanted and await self._verify(weights, {source: held.need}, {})):
            return []

        async def copy(node: str) -> None:
            if self._base and self._base is not weights:  # nothing undoes such a copy
                self._base.held.pop(self._stores[node], None)
            for spans in _chunks(joined(layout.spans[_in_order(layout, wanted[node])])[0]):
                if not await self._each([node], lambda _, s: s.copy(peer, publish_id, spans)):  # noqa: B023
                    return
            lacking[node] = lacking[node] & ~offered

        publish_id, ready = weights.publish_id, await self._make_room(weights, wanted)
        await asyncio.gather(*map(copy, ready))
        return [node for node in ready if not lacking[node].any()]

    async def _make_room(self, weights: StoredWeights, nodes: Mapping[str, object]) -> set[str]:
        publish_id, size, ready = weights.publish_id, weights.layout.nbytes, set[str]()
        for _ in range(2):  # the first call may only discover that a store is dead
            rest = nodes.keys() - ready
            ready.update(await self._each(rest, lambda _, store: store.begin(publish_id, size)))
        return ready

    def _mask(self, weights: StoredWeights, need: Need) -> Mask:
        return self._cells(need, weights.layout).mask

    def _cells_of(self, need: Need, layout: Layout) -> Cells:
        cells = _in_order(layout, mask := self._shares.mask(need, layout))
        return Cells(mask, cells, *joined(layout.spans[cells]))

    def _end(self, node: str) -> None:
        self._started.discard(node)
        self._stores.pop(node).kill()

    async def _while_it_answers(self, store: Store, work: Awaitable[T]) -> T:
        working = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([working], timeout=PING_EVERY_SECONDS))[0]:
                try:
                    await asyncio.wait_for(store.ping(), self._stall)
                except TimeoutError:
                    raise ConnectionError(f"it was silent for {self._stall:.3g} s") from None
            return working.result()
        finally:
            working.cancel()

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
            work = call(node, store := self._stores[node])
            if node in self._started and not seconds:  # its first bucket may load CUDA
                work = self._while_it_answers(store, work)
            try:
                results[node] = await asyncio.wait_for(work, deadline)
                self._started.add(node)
            except Exception as error:
                self.last_failure = explain(error, "a node's weight store", deadline)
                self._run.event("store_failed", node=node, reason=self.last_failure)
                if not isinstance(error, FleetError) and self._stores.get(node) is store:
                    self._end(node)

        await asyncio.gather(*map(one, sorted(nodes)))
        return results


def _groups(needs: Needs) -> Iterable[tuple[Need, list[str]]]:
    groups = defaultdict(list)
    for node, need in needs.items():
        groups[need].append(node)
    return groups.items()


def _in_order(layout: Layout, mask: Mask) -> Any:
    """The numbers of these cells, by their offsets."""
    return layout.order[mask[layout.order]]


def _chunks(spans: Spans) -> Iterator[Spans]:
    """The same bytes, in parts of at most COPY_BYTES."""
    chunk, room = [], COPY_BYTES
    for offset, size in spans.tolist():
        while size:
            chunk.append((offset, step := min(size, room)))
            offset, size, room = offset + step, size - step, room - step
            if not room:
                yield np.array(chunk)
                chunk, room = [], COPY_BYTES
    if chunk:
        yield np.array(chunk)
