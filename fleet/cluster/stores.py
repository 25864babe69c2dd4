"""The Ray actor of a node's weight store, and its handle."""

from typing import Any

import ray
from ray.actor import ActorProxy

from fleet.cluster.actors import TRIMMED_EVERY, UNRECORDED
from fleet.cluster.waiting import awaited, kill, unwrapped
from fleet.errors import FleetError, describe
from fleet.heap import trim_heap
from fleet.sync.buckets import Bucket
from fleet.sync.checksum import Sums
from fleet.sync.layout import Spans
from fleet.sync.store import WeightStore
from fleet.sync.transports import BucketRef

STORE_THREADS = 16  # for buckets, which each rank of a trainer sends two at a time


class WeightStoreActor:
    def __init__(self, folder: str | None = None) -> None:
        self._store = WeightStore(folder)

    @ray.method
    def begin(self, publish_id: int, nbytes: int) -> None:
        self._store.begin(publish_id, nbytes)

    @ray.method
    def receive(self, publish_id: int, ref: BucketRef) -> None:
        self._store.receive(publish_id, ref)

    @ray.method
    def write(self, publish_id: int, bucket: Bucket) -> None:
        self._store.write(publish_id, bucket)

    @ray.method
    def read(self, publish_id: int, spans: Spans) -> Bucket:
        return self._store.read(publish_id, spans)

    @ray.method
    def seal(self, publish_id: int, spans: Spans) -> tuple[str, Sums]:
        return self._store.seal(publish_id, spans)

    @ray.method
    def keep(self, publish_id: int | None) -> None:
        self._store.keep(publish_id)
        if publish_id and not publish_id % TRIMMED_EVERY:
            trim_heap()

    @ray.method(concurrency_group="pings")  # or it would queue behind buckets that never come
    def ping(self) -> None:
        pass


def start_store(folder: str | None, **options: Any) -> ActorProxy[WeightStoreActor]:
    actor: Any = ray.remote(concurrency_groups={"pings": 1})(WeightStoreActor)  # type: ignore[call-overload]
    options |= {"num_cpus": 0, "max_concurrency": STORE_THREADS, **UNRECORDED}
    return actor.options(**options).remote(folder)  # type: ignore[no-any-return]


class RemoteStore:
    """A WeightStoreActor as the control plane's Store."""

    def __init__(self, actor: ActorProxy[WeightStoreActor]) -> None:
        self.actor = actor
        self.begin, self.receive = awaited(actor.begin.remote), awaited(actor.receive.remote)
        self.seal, self.keep = awaited(actor.seal.remote), awaited(actor.keep.remote)
        self.ping = awaited(actor.ping.remote)

    async def copy(self, peer: "RemoteStore", publish_id: int, spans: Spans) -> None:
        """By reference, so that the bytes go from store to store."""
        try:
            bucket = peer.actor.read.remote(publish_id, spans)
            await unwrapped(self.actor.write.remote(publish_id, bucket))
        except Exception as error:  # it may be the peer's, and this store's next call will tell
            raise FleetError(f"cannot copy from another node: {describe(error)}") from error

    def kill(self) -> None:
        kill(self.actor)
