"""What the fleet reports about itself."""

from dataclasses import dataclass
from enum import StrEnum


class ReplicaState(StrEnum):
    """Later releases may add states."""

    STARTING = "starting"
    STALE = "stale"
    RELOADING = "reloading"
    SERVING = "serving"
    QUARANTINED = "quarantined"
    DRAINING = "draining"
    FAILED = "failed"
    REMOVED = "removed"


@dataclass(frozen=True, kw_only=True)
class DeferralStatus:
    """Whether Kimi K3's tail finalizes the experts' output, and why."""

    on: bool
    reason: str

    def __str__(self) -> str:
        return f"{'on' if self.on else 'off'} ({self.reason})"


@dataclass(frozen=True, kw_only=True)
class KernelStatus:
    """What computes a replica's experts. The counts include the cold start."""

    method: str
    experts: str
    builds: int
    """The most in any rank and layer."""
    conversions: int
    """The fewest in any rank and layer."""
    deferral: DeferralStatus | None = None
    """On only if it is on in every rank and layer. None for a model without K3's tail."""


@dataclass(frozen=True, kw_only=True)
class ReplicaStatus:
    name: str
    pool: str
    profile: str
    state: ReplicaState = ReplicaState.STARTING
    version: int | None = None
    """The version that it holds. None while that is in doubt."""
    pid: int | None = None
    """Of the replica's actor, on its node."""
    node: str | None = None
    kernel: KernelStatus | None = None
    """None for a model without experts."""
    max_model_len: int | None = None
    """None until it has started once."""
    restarts: int = 0
    reason: str | None = None
    """Why it is out of service."""


@dataclass(frozen=True, kw_only=True)
class Status:
    version: int
    step: int
    """The step in progress."""
    replicas: list[ReplicaStatus]
    halted: str | None = None
    """Why the fleet does no more work."""

    def max_model_len(self, pool: str | None = None) -> int:
        """The longest sequence that every replica of a pool, or of the fleet, takes."""
        lengths = (r.max_model_len for r in self.replicas if pool in (None, r.pool))
        return min(filter(None, lengths), default=0)


@dataclass(frozen=True, kw_only=True)
class PublishReport:
    version: int
    step: int
    """The step that this publish ended. The first of a resumed run begins it instead."""
    replicas: list[str]
    """Those that now serve the version."""
    bytes: int
    """Sent to each node."""
    transport: str
    seconds: dict[str, float]
    """By stage: stage, drain, load, verify."""
