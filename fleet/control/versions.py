"""The version in service. Every other part asks here, and keeps no copy of it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fleet.control.replicas import Replica
from fleet.engine.canary import Probe
from fleet.inflight import InFlight
from fleet.runs.writer import RunWriter
from fleet.sync.staging import StoredWeights
from fleet.types import PublishReport


class Baseline(NamedTuple):
    """The canary that a replica must match if it loads the version later."""

    probe: Probe
    only_source: Replica | None = None
    """The replica that gave it, for as long as no trainer and no peer has confirmed it."""


class Conversion(NamedTuple):
    """The same for the checksums of what its kernels read."""

    sums: bytes
    only_source: Replica | None = None


@dataclass(eq=False)
class Version:
    """All that is needed to put one version of the weights on a replica, and to verify it."""

    number: int
    weights: StoredWeights | None = None
    """None for version 0, which replicas read from the checkpoint."""
    baselines: dict[str, Baseline] = field(default_factory=dict)
    """By pool."""
    conversions: dict[tuple[str, int], Conversion] = field(default_factory=dict)
    """By pool, and by the kind of replica."""
    checkpoint: dict[str, bytes] = field(default_factory=dict)
    """By pool, the checksums of the checkpoint as its first replica read it.

    Later versions share version 0's, since an adapter that is published alone is served on it.
    """
    frozen: bool = False
    """Whether it stands for the models of the frozen pools, and not for the policy."""

    @property
    def sums(self) -> bytes:
        return self.weights.sums.tobytes() if self.weights else b""

    @property
    def is_loadable(self) -> bool:
        """A resumed run knows only the number of its last version, until its first publish."""
        return self.number == 0 or self.weights is not None


class Versions:
    def __init__(self, run: RunWriter) -> None:
        self.current = Version(run.last_version)
        self.frozen = Version(0, frozen=True)
        self.lock = asyncio.Lock()
        """Held by whoever loads replicas or changes the version."""
        self._run = run
        run.current_version = lambda: self.current.number
        self._changing, self._holders = asyncio.Lock(), InFlight()

    def of(self, replica: Replica) -> Version:
        """The one that it should serve."""
        return self.frozen if replica.frozen else self.current

    @asynccontextmanager
    async def held(self) -> AsyncIterator[int]:
        """The version in service stays in service until the block ends."""
        async with self._changing:  # behind any change that is waiting
            pass
        with self._holders.one():
            yield self.current.number

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """It takes the lock only once no one holds the version, since they may need a replica."""
        async with self._changing:
            await self._holders.until_idle()
            async with self.lock:
                yield

    def commit(self, version: Version, report: PublishReport) -> PublishReport:
        """Put a version in service, and end the step of the one before it."""
        self._run.event("published", **{k: v for k, v in vars(report).items() if k != "warnings"})
        if self.current.is_loadable:  # the first publish of a resumed run ends no step
            report = replace(report, warnings=self._run.next_step(report.seconds, published=True))
        self.current = version
        return report
