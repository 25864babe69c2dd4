"""What the results of the checks mean: which replicas may serve a version, and which may not."""

import asyncio
import random
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

from fleet.control.health import Event
from fleet.control.replicas import Replica, ReplicaSet
from fleet.control.versions import Baseline, Conversion, Version
from fleet.engine import canary
from fleet.engine.canary import Probe, Scores
from fleet.engine.protocol import CHANGED, Findings
from fleet.errors import PublishRejected
from fleet.profiles import PROFILES
from fleet.types import KernelStatus, ReplicaState

VIOLATIONS_RECORDED = 20
CANDIDATES = 24  # for a pool's canary. Drawn at random, they miss a majority once in 2^24 times


class Guards:
    """A failed check is always an event. It also removes the replica, unless guards only record."""

    def __init__(self, replicas: ReplicaSet) -> None:
        self._config, self._run, self.replicas = replicas.config, replicas.run, replicas
        self.enforced = self._config.guards == "enforce"

    def peer_limit(self, pool: str) -> float:
        """How far a canary of this pool may lie from those of its other replicas."""
        settings = self._config.pools[pool]
        return PROFILES[settings.profile].peer_gap * settings.canary_slack

    def trainer_limit(self, pool: str) -> float:
        settings = self._config.pools[pool]
        return PROFILES[settings.profile].trainer_gap * settings.canary_slack

    def fail(self, replica: Replica, version: int, check: str, detail: str) -> None:
        self._record_failure(replica, version, check, detail)
        if self.enforced:
            # No reload mends a captured graph's stale address, or what no reload carries.
            broken = check in ("audit", "wake", CHANGED) or replica.state is ReplicaState.STARTING
            reason = f"version {version} failed the {check}: {detail}"
            self.replicas.report(replica, Event.BROKEN if broken else Event.SUSPECT, reason)

    def _record_failure(self, replica: Replica, version: int, check: str, detail: str) -> None:
        replica.failed_checks.add(check)
        self._run.event(
            "check_failed", replica=replica.name, version=version, check=check, detail=detail
        )

    def examine(self, replica: Replica, version: int, findings: Findings) -> None:
        """Act on what the workers found in a load."""
        before, replica.findings = replica.findings, findings
        kernel, violations = findings.kernel, findings.violations
        if violations or _without_counts(before.kernel) != _without_counts(kernel):
            self._run.event(
                "audited",
                replica=replica.name,
                version=version,
                kernel=kernel and asdict(kernel),
                violation_count=len(violations),
                violations=[asdict(violation) for violation in violations[:VIOLATIONS_RECORDED]],
            )
        for check, detail in findings.faults.items():
            self.fail(replica, version, check, detail)
        if violations:
            more = f" (and {len(violations) - 1} more)" if len(violations) > 1 else ""
            self.fail(replica, version, "audit", f"{violations[0]}{more}")

    def damaged(self, replica: Replica, version: int, detail: str) -> None:
        """A live check failed. Many requests share one, so it is recorded once for each load."""
        if "live" not in replica.findings.faults:
            replica.findings = replace(replica.findings, faults={"live": detail})
            self.fail(replica, version, "live", detail)

    def has_the_checkpoint(self, replica: Replica, version: Version) -> bool:
        """Version 0 is read from a folder, which may have changed since the fleet started."""
        if not (found := replica.findings.checkpoint):
            return True
        if found.sums == (sums := version.checkpoint.setdefault(replica.pool, found.sums)):
            return True
        detail = f"{found.first_difference(sums)} differs from the checkpoint at the fleet's start"
        self._record_failure(replica, version.number, "digests", detail)
        if self.enforced:  # neither a reload nor a restart would help
            self.replicas.report(replica, Event.STRANDED, f"{detail}, so it awaits a publish")
        return not self.enforced

    def record_passes(
        self, version: int, gaps: dict[Replica, dict[str, float]], checks: dict[Replica, list[str]]
    ) -> None:
        """One event for the whole fleet: which checks each replica passed, and by how much."""
        if not gaps:
            return
        shared = [name for name in checks[next(iter(gaps))] if all(name in checks[r] for r in gaps)]
        limits = {
            pool: {"peer_gap": self.peer_limit(pool), "trainer_gap": self.trainer_limit(pool)}
            for pool in dict.fromkeys(replica.pool for replica in gaps)
        }
        figures, used = dict[str, dict[str, object]](), dict[str, float]()
        for replica, own in gaps.items():
            if "peers" not in checks[replica]:  # it was compared only with itself
                own = {kind: gap for kind, gap in own.items() if kind != "peer_gap"}
            figures[replica.name] = {kind: round(gap, 6) for kind, gap in own.items()}
            if kernel := replica.findings.kernel:
                figures[replica.name].update(builds=kernel.builds, conversions=kernel.conversions)
            if further := [name for name in checks[replica] if name not in shared]:
                figures[replica.name]["checks"] = further
            for kind in own.keys() & limits[replica.pool]:
                limit = own.get(f"{kind}_limit", limits[replica.pool][kind])
                used[kind] = max(used.get(kind, 0), round(own[kind] / limit, 6))
        self._run.event(
            "verified", version=version, checks=shared, limits=limits, used=used, replicas=figures
        )


def _without_counts(kernel: KernelStatus | None) -> KernelStatus | None:
    """The `verified` event has the counts, so a routine reload needs no `audited` event."""
    return kernel and replace(kernel, builds=0, conversions=0)


class ScoreRequest(NamedTuple):
    sequences: list[tuple[int, ...]]
    jittered: bool
    """Whether the trainer should disturb its rounding while it scores them."""
    with_image: Sequence[int] = ()
    """The indices of those that have the canary's image."""


ScoreReply = Sequence[Sequence[float]] | str | None
"""The logprobs of each sequence, or why the trainer has none. None while it is still scoring."""


class TrainerScores:
    """The trainer's logprobs of the canary. Nothing can call a trainer, so it polls for work."""

    def __init__(self, deadline: float, stall: float) -> None:
        self.requests: asyncio.Queue[ScoreRequest | None] = asyncio.Queue()
        """None ends them."""
        self.replies: asyncio.Queue[ScoreReply] = asyncio.Queue()
        self.known: dict[tuple[int, ...], Sequence[float]] = {}
        self._jittered: dict[tuple[int, ...], Sequence[float]] = {}
        self._deadline, self._stall = deadline, stall

    async def score(self, probes: Iterable[Probe], *, jittered: bool = False) -> Scores:
        known = self._jittered if jittered else self.known
        has_image = {sample.sequence: sample.has_image for probe in probes for sample in probe}
        if unknown := sorted(has_image.keys() - known.keys()):
            with_image = [index for index, sequence in enumerate(unknown) if has_image[sequence]]
            self.requests.put_nowait(ScoreRequest(unknown, jittered, with_image))
            try:
                reply = await asyncio.wait_for(self._reply(), self._deadline)
            except TimeoutError:
                reply = f"the trainer did not score the canary within {self._deadline:.3g} s"
            if isinstance(reply, str):
                raise PublishRejected(reply)
            known.update(zip(unknown, reply, strict=True))
        return known

    async def _reply(self) -> Sequence[Sequence[float]] | str:
        try:
            while (reply := await asyncio.wait_for(self.replies.get(), self._stall)) is None:
                pass
        except TimeoutError:
            return f"the trainer did not score the canary, and was silent for {self._stall:.3g} s"
        return reply


class CanaryCheck:
    """Judges the canaries of one version: each alone, against the trainer, and against peers."""

    def __init__(
        self,
        guards: Guards,
        version: Version,
        trainer: TrainerScores | None,
        arbiters: Container[Replica],
    ) -> None:
        """`arbiters` have just had a cold start, and decide where there is no majority."""
        self.probes: dict[Replica, Probe] = {}
        """Of the replicas that have not failed it."""
        self.gaps: defaultdict[Replica, dict[str, float]] = defaultdict(dict)
        self.baselines = dict(version.baselines)
        self.failed: set[Replica] = set()
        self.tied: set[str] = set()
        """The pools whose replicas disagreed, with no way to tell which is right."""
        self._arbiters = arbiters
        self._guards, self._version, self._trainer = guards, version, trainer

    def check_alone(self, replica: Replica, probe: Probe) -> None:
        if defect := canary.defect(probe, self._version.number):
            self._fail(replica, defect)
        else:
            self.probes[replica] = probe

    async def check_against_trainer(self, replicas: list[Replica]) -> None:
        if not (trainer := self._trainer):
            return
        unchecked = {r: self.probes[r] for r in replicas if not self.gaps[r]}
        limits = {replica: self._guards.trainer_limit(replica.pool) for replica in unchecked}
        distance = partial(canary.gap_to_trainer, scores=trainer.known)
        await trainer.score(probe for r, probe in unchecked.items() if distance(probe) > limits[r])
        for replica, probe in unchecked.items():
            gap, limit = distance(probe), limits[replica]
            # Noisy weights earn a wider limit. The trainer measures the noise, since a faulty
            # replica would excuse itself.
            if gap > limit:
                jittered = await trainer.score([probe], jittered=True)
                noise = canary.trainer_noise(probe, trainer.known, jittered)
                self.gaps[replica]["trainer_noise"] = noise
                limit = max(limit, min(limit * noise / canary.USUAL_NOISE, canary.WIDEST_GAP))
                self.gaps[replica]["trainer_gap_limit"] = limit
            self._check_gap(replica, "trainer_gap", gap, limit, "the trainer's")

    def check_against_peers(self, pool: str, replicas: list[Replica]) -> None:
        """Call it once all of the pool's replicas that will load the version have done so."""
        if pool not in self.baselines:
            self._check_against_another_pool(pool, replicas)
        if replicas := [replica for replica in replicas if replica in self.probes]:
            if baseline := self.baselines.get(pool) or self._choose_baseline(pool, replicas):
                self._check_against(baseline, pool, replicas)
            else:
                self._fail_all(replicas)

    def _choose_baseline(self, pool: str, replicas: list[Replica]) -> Baseline | None:
        """The canary that most replicas match or, failing that, the one nearest the trainer."""
        probes, limit = [self.probes[r] for r in replicas], self._guards.peer_limit(pool)
        if len(replicas) == 1 and not self._trainer and self._version.weights:
            return Baseline(probes[0], only_source=replicas[0])
        drawn = random.Random(0).sample(range(len(probes)), min(CANDIDATES, len(probes)))
        for probe in (probes[index] for index in sorted(drawn)):
            if 2 * sum(canary.gap_between(probe, other) <= limit for other in probes) > len(probes):
                return Baseline(probe)
        if self._trainer:
            return Baseline(self.probes[min(replicas, key=lambda r: self.gaps[r]["trainer_gap"])])
        return next((Baseline(self.probes[r]) for r in replicas if r in self._arbiters), None)

    def _check_against(self, baseline: Baseline, pool: str, replicas: list[Replica]) -> None:
        source, limit = baseline.only_source, self._guards.peer_limit(pool)
        gaps = {r: canary.gap_between(self.probes[r], baseline.probe) for r in replicas}
        agreeing = [replica for replica, gap in gaps.items() if gap <= limit]
        # An unconfirmed baseline that no other replica matches may itself be the wrong one, so
        # its source is reloaded too. The source alone cannot overturn it.
        if source and not agreeing and replicas != [source]:
            del self.baselines[pool]
            self._fail_all([*replicas, source])
            return
        self.baselines[pool] = baseline if agreeing == [source] else Baseline(baseline.probe)
        for replica, gap in gaps.items():
            self._check_gap(replica, "peer_gap", gap, limit, "its pool's")

    def _check_against_another_pool(self, pool: str, replicas: list[Replica]) -> None:
        """For a pool that missed the publish. Other kernels may differ as much as a trainer's."""
        for other, baseline in self._version.baselines.items():
            if not baseline.only_source:
                limit = max(map(self._guards.trainer_limit, (pool, other)))
                for replica in replicas:
                    gap = canary.gap_between(self.probes[replica], baseline.probe)
                    if not gap <= limit:
                        self._fail(replica, too_far(gap, f"those of pool {other}", limit))
                return

    def _check_gap(self, replica: Replica, kind: str, gap: float, limit: float, whose: str) -> None:
        self.gaps[replica][kind] = gap
        if not gap <= limit:
            self._fail(replica, too_far(gap, whose, limit))

    def _fail_all(self, replicas: list[Replica]) -> None:
        self.tied.add(replicas[0].pool)
        for replica in dict.fromkeys(replicas):
            self._fail(replica, "its pool disagrees, and no side has a majority")

    def _fail(self, replica: Replica, detail: str) -> None:
        self.probes.pop(replica, None)
        self.failed.add(replica)
        if replica.state in (ReplicaState.RELOADING, ReplicaState.SERVING):
            self._guards.fail(replica, self._version.number, "canary", detail)


class ConversionCheck:
    """A pool's replicas of one kind must turn the same weights into the same bytes."""

    def __init__(self, guards: Guards, version: Version, arbiters: Container[Replica]) -> None:
        self.baselines = dict(version.conversions)
        self.tied: set[str] = set()
        self._guards, self._number, self._arbiters = guards, version.number, arbiters
        self._is_final = version.frozen  # a later start may find other files in the model's folder

    def compare(self, replicas: list[Replica]) -> None:
        """Call it once all of the replicas that will load the version have done so."""
        kinds = defaultdict[tuple[str, int], dict[Replica, bytes]](dict)
        for replica in replicas:
            if converted := replica.findings.converted:
                kinds[replica.pool, converted.kind][replica] = converted.sums
        for kind, votes in kinds.items():
            baseline = self.baselines.pop(kind, None)
            if baseline and baseline.only_source:
                votes, baseline = {baseline.only_source: baseline.sums} | votes, None
            (sums, count), *others = Counter(votes.values()).most_common()
            if not baseline and 2 * count <= len(votes):
                baseline = next((Conversion(votes[r]) for r in votes if r in self._arbiters), None)
            if baseline or 2 * count > len(votes):
                only_source = next(iter(votes)) if len(votes) == 1 and not self._is_final else None
                self.baselines[kind] = baseline = baseline or Conversion(sums, only_source)
                for replica in (replica for replica in votes if votes[replica] != baseline.sums):
                    self._fail(replica, baseline.sums, "that of like replicas")
                continue
            self.tied.add(kind[0])
            for replica, own in votes.items():
                other = others[0][0] if own == sums else sums
                self._fail(replica, other, "another replica's, and no side has a majority")

    def _fail(self, replica: Replica, sums: bytes, whose: str) -> None:
        converted = replica.findings.converted
        if converted and replica.state in (ReplicaState.RELOADING, ReplicaState.SERVING):
            detail = f"{converted.first_difference(sums)} differs from {whose}"
            self._guards.fail(replica, self._number, "conversion", detail)


def too_far(gap: float, whose: str, limit: float) -> str:
    return f"its logprobs are {gap:.3g} from {whose}, and {limit:.3g} is allowed"
