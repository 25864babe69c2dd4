"""What the control plane and a replica say to each other. It imports neither vLLM nor torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from fleet.engine.canary import Probe
from fleet.sync.digests import Digests
from fleet.sync.manifest import Manifest
from fleet.types import DeferralStatus, KernelStatus, Rollout, Sampling

INTERRUPTED = "interrupted"
"""The finish_reason of a rollout that is to be continued. No caller sees it."""


@dataclass(frozen=True)
class Request:
    """One sample."""

    begun: Rollout
    """The prompt, and what was sampled before a reload interrupted it."""
    sampling: Sampling
    seed: int
    timeout: float


@dataclass
class Image:
    """A version of the weights in the stores of the replica's nodes."""

    paths: dict[str, str]
    """By node, the actor's first."""
    manifest: Manifest
    digests: Digests
    scrambled: bool = False
    """Whether to change every tensor on its way in, to see that a load has any effect."""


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
        if not (layers := [layer for report in reports for layer in report["kernels"]]):
            return cls(None, violations, faults)
        deferrals = (DeferralStatus(**one) for report in reports for one in report["deferrals"])
        kernel = KernelStatus(
            method=", ".join(sorted({layer["method"] for layer in layers})),
            experts=", ".join(sorted({layer["experts"] for layer in layers})),
            builds=max(layer["builds"] for layer in layers),
            conversions=min(layer["conversions"] for layer in layers),
            deferral=min(deferrals, key=lambda deferral: deferral.on, default=None),
        )
        return cls(kernel, violations, faults)


@dataclass(frozen=True)
class EngineInfo:
    pid: int
    nodes: tuple[str, ...]
    """Ray's ids for those that hold its ranks, the actor's first."""
    address: str
    max_model_len: int
    capacity: int
    """Requests that it takes at once. The rest wait for whichever replica frees up first."""
    findings: Findings
    adaptable: tuple[str, ...] = ()
    """The modules that vLLM can put a LoRA adapter on, by the last part of their names."""


class EngineHandle(Protocol):
    """Any exception but RequestRefused means that the replica can no longer be trusted."""

    async def start(self, lora_rank: int, prove: bool) -> EngineInfo:
        """Return once version 0 is loaded, with room for an adapter if `lora_rank` is above 0.

        With `prove`, it has also checked that a reload gives what the cold start gave.
        """

    async def generate(self, request: Request) -> Rollout: ...

    async def score(self, token_ids: list[int]) -> list[float]: ...

    async def interrupt(self, oldest: int) -> None:
        """End the requests in flight that have no token from a version before this one."""

    async def reload(self, version: int, image: Image | None) -> Findings:
        """Load an image, or else the checkpoint again. It aborts any request in flight."""

    async def probe(self) -> Probe:
        """Run the canary."""

    async def ping(self) -> None: ...
