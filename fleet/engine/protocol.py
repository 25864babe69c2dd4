"""What the control plane and a replica say to each other. It imports neither vLLM nor torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from fleet.engine.canary import Probe
from fleet.errors import FleetError
from fleet.packed import Packed
from fleet.sync.checksum import Sums
from fleet.sync.layout import Layout, Share
from fleet.types import DeferralStatus, KernelStatus, Load, Sampling

INTERRUPTED = "interrupted"
"""The finish_reason of a rollout that is to be continued. No caller sees it."""
DROPPED = "dropped"
"""The fault of a load that does not carry a layer which the engine gave up in its sleep."""
CHANGED = "frozen weights"
"""The fault of a frozen model whose weights are not those that it started with."""


@dataclass(frozen=True)
class Request:
    """One sample."""

    begun: Packed
    """The prompt, and what was sampled before a reload interrupted it."""
    sampling: Sampling
    seed: int
    timeout: float
    in_pieces: bool = False


Report = Callable[[Packed], None]
"""Is given each piece of a rollout."""


@dataclass
class Image:
    """A version of the weights in the stores of the replica's nodes."""

    paths: dict[str, str]
    """By node."""
    layout: Layout | None
    """None if it is that of the engine's last image."""
    sums: Sums
    scrambled: bool = False
    """Whether to change every tensor on its way in, to see that a load has any effect."""
    checkpoint: bytes | None = None
    """The sums that `Findings.checkpoint` has to have, once they are known."""


class Purpose(StrEnum):
    """Of a load. The last two are the halves of the proof with which an engine starts."""

    SERVE = "serve"
    SURVEY = "survey"
    RESTORE = "restore"


class WeightsDamaged(FleetError):
    """An engine's weights are no longer what it loaded. It has the result that they gave."""

    def __init__(self, detail: str, result: Any = None) -> None:
        super().__init__(detail)
        self.result = result


class Converted(NamedTuple):
    """The checksums of all that a replica's kernels read, or that it read of the checkpoint."""

    kind: int
    """Equal for replicas with the same hardware, kernels and tensors, whose sums must agree."""
    names: str
    """A line for each sum."""
    sums: bytes

    @classmethod
    def of_ranks(cls, reports: Sequence[Mapping[str, Any]], key: str) -> "Converted":
        ranks = enumerate(report.get(key, ()) for report in reports)
        rows = [(f"rank {rank}: {name}", *rest) for rank, own in ranks for name, *rest in own]
        kernels = [(r["hardware"], [k["experts"] for k in r["kernels"]]) for r in reports]
        kind = xxhash.xxh3_64_intdigest(repr((kernels, [row[:2] for row in rows])).encode())
        sums = np.array([row[2] for row in rows], np.uint64)
        return cls(kind, "\n".join(row[0] for row in rows), sums.tobytes())

    def first_difference(self, sums: bytes) -> str:
        if len(sums) != len(self.sums):
            return "the set of tensors"
        ours, theirs = (np.frombuffer(some, np.uint64) for some in (self.sums, sums))
        return self.names.splitlines()[int((ours != theirs).argmax())]


@dataclass(frozen=True)
class Violation:
    rank: int
    layer: str
    attribute: str
    problem: str

    def __str__(self) -> str:
        return f"rank {self.rank}, {self.layer or 'the model'}: {self.attribute} {self.problem}"


@dataclass(frozen=True)
class Findings:
    """What the workers found in one load, over all the ranks."""

    kernel: KernelStatus | None = None
    violations: tuple[Violation, ...] = ()
    faults: Mapping[str, str] = field(default_factory=dict)
    """By check, its first fault."""
    converted: Converted | None = None
    received: int = 0
    """The most bytes of the image that one rank read."""
    checkpoint: Converted | None = None
    """If the load was of the checkpoint, or of an adapter alone, which is served on that."""

    @classmethod
    def of_ranks(cls, reports: Sequence[Mapping[str, Any]]) -> "Findings":
        violations: tuple[Violation, ...] = ()
        faults: dict[str, str] = {}
        for rank, report in enumerate(reports):
            violations += tuple(Violation(rank, *violation) for violation in report["violations"])
            for check, fault in report.get("faults", ()):
                faults.setdefault(check, f"rank {rank}: {fault}")
        skipped = [set(report.get("elsewhere", ())) for report in reports]
        if skipped and (by_all := set.intersection(*skipped)):
            faults.setdefault("ledger", f"{min(by_all)} was consumed by no rank")
        received = max(report.get("received", 0) for report in reports)
        converted, read = (Converted.of_ranks(reports, key) for key in ("weights", "checkpoint"))
        findings = cls(None, violations, faults, converted, received, read if read.sums else None)
        if not (layers := [layer for report in reports for layer in report["kernels"]]):
            return findings
        deferrals = (DeferralStatus(**one) for report in reports for one in report["deferrals"])
        kernel = KernelStatus(
            method=", ".join(sorted({layer["method"] for layer in layers})),
            experts=", ".join(sorted({layer["experts"] for layer in layers})),
            builds=max(layer["builds"] for layer in layers),
            conversions=min(layer["conversions"] for layer in layers),
            deferral=min(deferrals, key=lambda deferral: deferral.on, default=None),
        )
        return replace(findings, kernel=kernel)


class Progress(NamedTuple):
    """Of an engine's loads and canaries."""

    steps: int = 0
    """It grows whenever a step begins or ends."""
    usual_seconds: float = 0
    """What the step in progress took the last time. Infinite if this is the first."""


class Rank(NamedTuple):
    node: str
    """Ray's id for it."""
    share: int
    """An id for the parts of the checkpoint that it keeps."""


@dataclass(frozen=True)
class EngineInfo:
    pid: int
    ranks: tuple[Rank, ...]
    address: str
    max_model_len: int
    capacity: int
    """Requests that it takes at once. The rest wait for whichever replica frees up first."""
    findings: Findings
    adaptable: tuple[str, ...] = ()
    """The modules that vLLM can put a LoRA adapter on, by the last part of their names."""
    whole: tuple[str, ...] = ()
    """Patterns for the tensors whose loaders could not be mapped."""


class EngineHandle(Protocol):
    """Any exception but RequestRefused or WeightsDamaged means that only a new engine can help.

    A ConnectionError means that the replica's process or node is gone.
    """

    async def start(self, lora_rank: int) -> EngineInfo:
        """Return once version 0 is loaded, with room for an adapter if `lora_rank` is above 0."""

    async def shares(self) -> dict[int, Share]:
        """Those of its ranks, by their ids."""

    async def generate(self, request: Request) -> Packed:
        """Like `score`, it returns only after a check of the weights that began after its end."""

    async def stream(self, request: Request, report: Report) -> Packed:
        """The same, and meanwhile it reports the new tokens, but never a rollout's last."""

    async def score(self, sequence: Packed) -> bytes: ...

    async def interrupt(self, oldest: int) -> None:
        """End the requests in flight that have no token from a version before this one."""

    async def reload(self, version: int, image: Image | None) -> Findings:
        """Load an image, or else the checkpoint again. It aborts any request in flight.

        An image without base weights goes on the checkpoint's, which are read only if need be.
        """

    async def sleep(self) -> None:
        """Give up the weights and the KV cache. The next reload wakes it."""

    async def probe(self) -> Probe:
        """Run the canary."""

    async def progress(self) -> Progress:
        """It answers at once, whatever the engine's ranks are doing."""

    async def ping(self) -> Load: ...
