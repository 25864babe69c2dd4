"""How a bucket reaches other nodes. A transport sends it, and each store fetches it by a ref."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from fleet.errors import FleetError, describe
from fleet.sync.buckets import Bucket


class TransportError(FleetError):
    """The transport failed. The store is sound, and can take the bucket another way."""


@dataclass
class Receiver:
    """What a store keeps from one bucket to the next."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    memberships: dict[Any, Any] = field(default_factory=dict)
    """Of broadcasts, with the one that was used last at the end."""


class BucketRef(Protocol):
    """Where one store finds a bucket. It must be small, since it passes through the coordinator."""

    def fetch(self, receiver: Receiver) -> Bucket: ...


class Transport(Protocol):
    def send(self, bucket: Bucket) -> AbstractContextManager[Mapping[str, BucketRef]]:
        """Start sending, and give each node's ref. Leave once they have been fetched."""

    def close(self) -> None: ...


@contextmanager
def reporting(what: str, *errors: type[Exception]) -> Iterator[None]:
    """Raises these errors as a TransportError."""
    try:
        yield
    except errors as error:
        raise TransportError(f"{what}: {describe(error)}") from error
