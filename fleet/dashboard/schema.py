"""The fields of the records that the dashboard reads, and what it makes of them."""

from typing import Any

from msgspec import Struct


class Counts(Struct, gc=False):
    rollouts: int = 0
    tokens: int = 0
    errors: dict[str, int] = {}


class Tagged(Counts, gc=False):
    replicas: dict[str, Counts] = {}


class StepRecord(Struct, gc=False):
    step: int
    weight_version: int
    rollouts: int
    errors: dict[str, int]
    replicas: dict[str, Counts]
    tokens: int = 0
    time: float = 0
    retried: dict[str, int] = {}
    tags: dict[str, Tagged] = {}
    metrics: dict[str, float | None] = {}
    seconds: dict[str, float] = {}


class Figures(Struct, gc=False):
    peer_gap: float | None = None
    trainer_gap: float | None = None
    builds: int | None = None
    conversions: int | None = None


class EventRecord(Struct, gc=False):
    event: str
    step: int
    time: float
    replica: str | None = None
    version: int | None = None
    replicas: dict[str, Figures] | list[str] | int | None = None
    reason: str | None = None
    check: str | None = None
    detail: str | None = None
    profile: str | None = None
    node: str | None = None
    kernel: dict[str, Any] | None = None
    planned: bool = False


class Row(Struct, gc=False):
    """A step, as the page and the JSON routes give it."""

    step: int
    version: int
    time: float
    rollouts: int
    tokens: int
    errors: dict[str, int]
    retried: dict[str, int]
    tags: dict[str, Counts]
    metrics: dict[str, float | None]
    seconds: dict[str, float]
    failed: dict[str, Counts]
    """The replicas that gave an error, with their counts under all tags."""
    served: str
    """For each of the run's replicas in order, 1 if it gave a rollout."""
    reloaded: str
    """And 1 if it was verified on new weights."""


class Failure(Struct, gc=False):
    """The errors of one step under one tag."""

    step: int
    version: int
    tag: str
    rollouts: int
    errors: dict[str, int]
    failed: dict[str, Counts]


class Incident(Struct, gc=False):
    step: int
    time: float
    kind: str
    replicas: list[str]
    text: str


class Replica(Struct):
    name: str
    state: str = "starting"
    node: str | None = None
    profile: str | None = None
    version: int | None = None
    restarts: int = 0
    reason: str | None = None
    kernel: dict[str, Any] | None = None
    builds: int | None = None
    conversions: int | None = None
    canary: Figures | None = None
    canary_version: int | None = None
    canary_failure: str | None = None
    rollouts: int = 0
    errors: int = 0


class LiveReplica(Struct):
    name: str
    state: str
    profile: str


class LiveStatus(Struct):
    time: float = 0
    replicas: list[LiveReplica] = []
