"""Which replicas exist and what state each is in."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

from fleet.engine.protocol import Findings, Replica
from fleet.errors import describe
from fleet.status import ReplicaState, ReplicaStatus
from fleet.weights.buckets import Bucket

VIOLATIONS_RECORDED = 20


class Store(Protocol):
    """A node's WeightStore, called remotely."""

    async def begin(self, ticket: int, nbytes: int) -> None: ...
    async def write(self, ticket: int, bucket: Bucket) -> None: ...
    async def seal(self, ticket: int) -> str: ...
    async def commit(self, ticket: int) -> None: ...
    async def discard(self) -> None: ...


class Events(Protocol):
    def __call__(self, kind: str, /, **details: Any) -> None: ...


@dataclass(eq=False)
class Member:
    status: ReplicaStatus
    replica: Replica
    store: Store
    capacity: int
    """Requests that it takes at once. The rest wait for whichever replica frees up first."""
    max_model_len: int = 0
    in_flight: int = 0

    @property
    def name(self) -> str:
        return self.status.name

    @property
    def failed(self) -> bool:
        return self.status.state is ReplicaState.FAILED


@dataclass
class Roster:
    members: list[Member]
    event: Events
    enforce: bool
    """Whether a failed audit takes a replica out of service."""
    on_change: Callable[[], None] = lambda: None
    _stopping: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members)

    def alive(self) -> list[Member]:
        return [member for member in self.members if not member.failed]

    def update(self, member: Member, **changes: Any) -> None:
        """A failed replica stays failed, whatever reports on it afterwards."""
        if not member.failed:
            member.status = replace(member.status, **changes)
            self.on_change()

    def admit(self, member: Member, version: int, findings: Findings) -> None:
        """Put a replica that has loaded a version into service, if its audit allows."""
        kernel, violations = findings.kernel, findings.violations
        self.update(member, version=version, kernel=kernel)
        if kernel or violations:
            self.event(
                "audited",
                replica=member.name,
                version=version,
                kernel=kernel and asdict(kernel),
                violation_count=len(violations),
                violations=[asdict(violation) for violation in violations[:VIOLATIONS_RECORDED]],
            )
        if violations and self.enforce:
            more = f" (and {len(violations) - 1} more)" if len(violations) > 1 else ""
            self.fail(member, f"the audit of version {version} failed: {violations[0]}{more}")
        else:
            self.update(member, state=ReplicaState.SERVING)

    def fail(self, member: Member, reason: str) -> None:
        """Take a replica out of service, and free its hardware."""
        if not member.failed and member.name not in self._stopping:
            self.update(member, state=ReplicaState.FAILED, reason=reason)
            self._stop(member)
            self.event("replica_failed", replica=member.name, reason=reason)

    def failures(self) -> str:
        return "; ".join(f"{m.name}: {m.status.reason}" for m in self.members if m.failed)

    async def stop_all(self) -> None:
        for member in self.members:
            self._stop(member)
        await asyncio.gather(*self._stopping.values())

    def _stop(self, member: Member) -> None:
        if member.name not in self._stopping:
            self._stopping[member.name] = asyncio.create_task(member.replica.stop())


def explain(error: Exception, doing: str, deadline: float) -> str:
    if isinstance(error, TimeoutError):
        return f"{doing} took more than {deadline:.3g} s"
    return f"{doing} failed: {describe(error)}"
