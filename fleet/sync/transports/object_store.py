"""Through Ray's object store: shared memory on the sender's node, and one copy to each other."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import RayError

from fleet.sync.buckets import Bucket
from fleet.sync.transports import BucketRef, Receiver, reporting


class ObjectStoreRef(NamedTuple):
    reference: Any
    seconds: float

    def fetch(self, receiver: Receiver) -> Bucket:
        with reporting("a bucket did not arrive", RayError):
            return cast(Bucket, ray.get(self.reference, timeout=self.seconds))


class ObjectStoreTransport:
    def __init__(self, nodes: Iterable[str], seconds: float) -> None:
        self._nodes, self._seconds = list(nodes), seconds

    @contextmanager
    def send(self, bucket: Bucket) -> Iterator[dict[str, BucketRef]]:
        yield dict.fromkeys(self._nodes, ObjectStoreRef(ray.put(bucket), self._seconds))

    def close(self) -> None:
        pass
