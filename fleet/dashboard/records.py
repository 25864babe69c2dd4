"""A run's records as the dashboard reads them, and the rows and incidents that it derives."""

import math
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

T = TypeVar("T")

FIRST_BYTES = 256
INCIDENTS = {
    "check_failed": "{replica} failed the {check} check on version {version}: {detail}",
    "replica_quarantined": "{replica} was quarantined: {reason}",
    "replica_restarting": "{replica} was restarted: {reason}",
    "replica_prepared": "{replica} was restarted as planned: {reason}",
    "replica_failed": "{replica} failed for good: {reason}",
    "replica_stale": "{replica} fell behind: {reason}",
    "replica_readmitted": "{replica} serves again, on version {version}",
    "replica_removed": "{replica} was removed: {reason}",
    "rolled_back": "the reload was rolled back to version {version}",
    "publish_rejected": "a publish was rejected: {reason}",
    "store_failed": "a weight store failed: {reason}",
    "transport_failed": "a transport was abandoned: {reason}",
    "turn_lapsed": "a trainer's turn was ended: {reason}",
    "disk_low": "the disk is nearly full: {reason}",
    "disk_freed": "the disk has room again, and every rollout is stored",
    "halted": "{reason}",
    "run_opened": "the run was resumed",
}
"""The events that a user should know of, in words."""
HARMLESS = {"disk_freed", "replica_prepared", "replica_readmitted", "replica_removed", "run_opened"}


class Counts(Struct, gc=False):
    rollouts: int = 0
    tokens: int = 0
    errors: dict[str, int] = {}


class Served(Struct, gc=False):
    """Of Counts, only what every replica of every step is read for."""

    rollouts: int = 0


class Tagged(Counts, gc=False):
    replicas: dict[str, Counts] = {}


class Usage(Struct, gc=False):
    served: int
    idle: float
    slowest: str
    slowest_seconds: float
    median_seconds: float


class StepRecord(Struct, gc=False):
    step: int
    weight_version: int
    rollouts: int
    errors: dict[str, int]
    replicas: msgspec.Raw
    """They are most of a run's bytes, so they are decoded on demand."""
    tokens: int = 0
    time: float = 0
    retried: dict[str, int] = {}
    tags: dict[str, Tagged] = {}
    metrics: dict[str, float | None] = {}
    seconds: dict[str, float] = {}
    cut_off: int | None = None
    usage: Usage | None = None

    def by_replica(self) -> dict[str, Counts]:
        return _decoded(self.replicas, dict[str, Counts]) or {}

    def served(self) -> dict[str, Served]:
        return _decoded(self.replicas, dict[str, Served]) or {}


class Figures(Struct, gc=False):
    peer_gap: float | None = None
    trainer_gap: float | None = None
    trainer_gap_limit: float | None = None
    builds: int | None = None
    conversions: int | None = None
    checks: tuple[str, ...] = ()


class EventRecord(Struct, gc=False):
    event: str
    step: int
    time: float
    replica: str | None = None
    version: int | None = None
    replicas: msgspec.Raw = msgspec.Raw()
    """The next event supersedes them, so they are seldom decoded."""
    reason: str | None = None
    check: str | None = None
    detail: str | None = None
    profile: str | None = None
    node: str | None = None
    kernel: dict[str, Any] | None = None
    planned: bool = False
    interrupted: bool | None = None
    config: str | None = None
    checks: list[str] | None = None
    limits: dict[str, dict[str, float]] = {}
    used: dict[str, float] = {}

    def names(self) -> list[str]:
        return _decoded(self.replicas, list[str]) or []

    def figures(self) -> dict[str, Figures]:
        return _decoded(self.replicas, dict[str, Figures]) or {}


def _decoded(raw: msgspec.Raw, kind: type[T]) -> T | None:
    """None if the field is absent, or of another kind in this event."""
    try:
        return msgspec.json.decode(raw, type=kind)
    except msgspec.DecodeError:
        return None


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
    served: str | int
    """For each of the run's replicas in order, 1 if it gave a rollout. A number is so many 1s."""
    reloaded: str | int
    """The same for those that were verified on new weights."""
    usage: Usage | None
    canary: dict[str, float]
    """The largest share of each of its limits that a replica's canary took up."""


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
    rollouts: int | None = None
    """None until `count_by_replica`."""
    errors: int = 0


class LiveReplica(Struct):
    name: str
    state: str
    profile: str


class LiveStatus(Struct):
    time: float = 0
    replicas: list[LiveReplica] = []


decode_step = msgspec.json.Decoder(StepRecord).decode
decode_event = msgspec.json.Decoder(EventRecord).decode


class JsonlReader(Generic[T]):
    """Follows an append-only file, reading each byte once."""

    def __init__(self, decode: Callable[[bytes], T]) -> None:
        self.offset = self.start = 0
        """Where the last line that was read ends, and where it begins."""
        self.damage: list[str] = []
        """Whole lines that cannot be decoded. A last line without its newline is waited for."""
        self._decode = decode
        self._lines, self._first = 0, b""

    def is_replaced(self, file: Path | None) -> bool:
        """Whether what was read so far is no longer how the file begins."""
        if not self.offset:
            return False
        if file is None or file.stat().st_size < self.offset:
            return True
        with open(file, "rb", buffering=0) as stream:
            return stream.read(len(self._first)) != self._first

    def read(self, file: Path | None, end: float = math.inf) -> Iterator[T]:
        if file is None:
            return
        with open(file, "rb", buffering=1 << 20) as stream:
            stream.seek(self.offset)
            for line in stream:
                if not line.endswith(b"\n") or self.offset >= end:
                    return
                self._first = self._first or line[:FIRST_BYTES]
                self.start, self._lines = self.offset, self._lines + 1
                self.offset += len(line)
                try:
                    if not line.isspace():
                        yield self._decode(line.removeprefix(BOM_UTF8))
                except (msgspec.DecodeError, UnicodeDecodeError) as error:
                    self.damage.append(f"{file.name}, line {self._lines}: {error}")


def incident_of(event: EventRecord) -> Incident | None:
    if event.event not in INCIDENTS:
        return None
    kind = "replica_prepared" if event.planned else event.event
    text = INCIDENTS[kind].format_map({f: getattr(event, f) for f in event.__struct_fields__})
    replicas = [event.replica] if event.replica else event.names()
    return Incident(event.step, event.time, kind, replicas, text)
