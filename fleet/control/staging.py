"""Broadcast one publish into every node's weight store, while the replicas still serve."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from fleet.config import Timeouts
from fleet.control.roster import Store, explain
from fleet.errors import PublishRejected
from fleet.weights.buckets import Bucket
from fleet.weights.manifest import Manifest, payload_bytes

SECONDS_PER_GB = 10

T = TypeVar("T")


class Staging:
    """A store that fails is left behind. The publish is rejected only when none is left."""

    def __init__(
        self, ticket: int, manifest: Manifest, stores: Iterable[Store], timeouts: Timeouts
    ) -> None:
        self.ticket = ticket
        self.manifest = manifest
        self.nbytes = payload_bytes(manifest)
        self.deadline = timeouts.reload + SECONDS_PER_GB * self.nbytes / 1e9
        self.began = time.monotonic()
        self.lost: dict[Store, str] = {}
        self._stores = set(stores)

    async def begin(self) -> None:
        await self._stage(lambda store: store.begin(self.ticket, self.nbytes))

    async def write(self, bucket: Bucket) -> None:
        await self._stage(lambda store: store.write(self.ticket, bucket))

    async def seal(self) -> dict[Store, str]:
        """Where each store that holds the whole image has it."""
        return await self._stage(lambda store: store.seal(self.ticket))

    async def commit(self) -> None:
        await self._each(lambda store: store.commit(self.ticket))

    async def discard(self) -> None:
        await self._each(lambda store: store.discard())

    async def _stage(self, call: Callable[[Store], Awaitable[T]]) -> dict[Store, T]:
        if not (results := await self._each(call)):
            raise PublishRejected(f"no node took the weights: {'; '.join(self.lost.values())}")
        return results

    async def _each(self, call: Callable[[Store], Awaitable[T]]) -> dict[Store, T]:
        results = {}

        async def one(store: Store) -> None:
            try:
                results[store] = await asyncio.wait_for(call(store), self.deadline)
            except Exception as error:
                self.lost[store] = explain(error, "the node's weight store", self.deadline)

        await asyncio.gather(*map(one, self._stores - self.lost.keys()))
        return results
