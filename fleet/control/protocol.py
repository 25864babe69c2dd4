"""What the control plane needs of a cluster. It runs on Ray, and on scripts in its tests."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from fleet.engine.protocol import Replica
from fleet.sync.digests import Digests
from fleet.sync.manifest import Manifest
from fleet.sync.transports import Parcel


class Store(Protocol):
    """A node's WeightStore. Any exception but FleetError means that it has lost what it held."""

    async def begin(self, ticket: int, nbytes: int) -> None: ...
    async def receive(self, ticket: int, parcel: Parcel) -> None: ...
    async def copy(self, peer: Any, ticket: int, offset: int, length: int) -> None: ...
    async def verify(self, ticket: int, manifest: Manifest, digests: Digests) -> str: ...
    async def keep(self, tickets: Collection[int]) -> None: ...
    def kill(self) -> None: ...


class Hardware(Protocol):
    def nodes(self) -> set[str]:
        """Those on which replicas are reserved."""

    async def reserve(self, pool: str, replicas: Sequence[str]) -> None:
        """Room for all of them or for none."""

    def launch(self, pool: str, replica: str, restarts: int) -> Replica:
        """Kills the replica's previous engine, if it has one."""

    async def release(self, replica: str, *, gently: bool) -> None:
        """Stop its engine and give up its room."""

    def open_store(self, node: str) -> Store: ...


class Events(Protocol):
    def __call__(self, kind: str, /, **details: Any) -> None: ...
