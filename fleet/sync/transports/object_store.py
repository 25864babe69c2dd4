"""Through Ray's object store: shared memory on the sender's node, and one copy to each other."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import RayError

from fleet.errors import describe
from fleet.sync.buckets import Bucket
from fleet.sync.transports import Inbox, Parcel, Undelivered


class ObjectStoreParcel(NamedTuple):
    reference: Any
    seconds: float

    def collect(self, inbox: Inbox) -> Bucket:
        try:
            return cast(Bucket, ray.get(self.reference, timeout=self.seconds))
        except RayError as error:
            raise Undelivered(f"a bucket did not arrive: {describe(error)}") from error


class ObjectStoreTransport:
    def __init__(self, nodes: Iterable[str], seconds: float) -> None:
        self._nodes, self._seconds = list(nodes), seconds

    @contextmanager
    def post(self, bucket: Bucket) -> Iterator[dict[str, Parcel]]:
        yield dict.fromkeys(self._nodes, ObjectStoreParcel(ray.put(bucket), self._seconds))

    def close(self) -> None:
        pass
