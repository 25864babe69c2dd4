"""How a bucket reaches other nodes. A transport posts it, and each store collects its parcel."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from fleet.errors import FleetError
from fleet.sync.buckets import Bucket


class Undelivered(FleetError):
    """The transport failed. The store is sound, and can take the bucket another way."""


@dataclass
class Inbox:
    """What a store keeps from one parcel to the next."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    groups: dict[Any, Any] = field(default_factory=dict)


class Parcel(Protocol):
    """Small, since it passes through the coordinator."""

    def collect(self, inbox: Inbox) -> Bucket: ...


class Transport(Protocol):
    def post(self, bucket: Bucket) -> AbstractContextManager[Mapping[str, Parcel]]:
        """Start sending, and give each node's parcel. Leave once they have been collected."""

    def close(self) -> None: ...
