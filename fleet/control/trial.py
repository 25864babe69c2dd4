"""Load a release on replicas, and find out which of them may serve it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fleet.config import Config
from fleet.control.drain import drain
from fleet.control.guards import Guards
from fleet.control.health import LOADABLE, Event
from fleet.control.member import Member
from fleet.control.protocol import Events
from fleet.control.referee import Referee
from fleet.control.release import Release, Standard
from fleet.control.roster import ReplicaLost, Roster
from fleet.engine import canary
from fleet.engine.protocol import Image
from fleet.errors import RequestRefused
from fleet.profiles import PROFILES
from fleet.types import ReplicaState

STAGES = ("drain", "load", "verify")


@dataclass(frozen=True)
class Court:
    """What every trial of a fleet shares."""

    config: Config
    roster: Roster
    guards: Guards
    event: Events
    deadline: float

    def limit(self, pool: str, kind: str) -> float:
        """A tolerance of the canary's."""
        settings = self.config.pools[pool]
        usual: float = getattr(PROFILES[settings.profile], kind)
        return usual * settings.canary_slack


class Trial:
    """A replica that has passed so far is RELOADING, until `admit` or `dismiss`."""

    def __init__(
        self, court: Court, release: Release, paths: Mapping[str, str], referee: Referee | None
    ) -> None:
        self.tried: list[Member] = []
        self.refereed = referee is not None
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self.split = False
        """Whether replicas disagreed, with no way to tell which is right."""
        self._court, self._release, self._paths, self._referee = court, release, paths, referee
        self._probes: dict[Member, canary.Probe] = {}
        self._gaps: defaultdict[Member, dict[str, float]] = defaultdict(dict)
        self._standards = dict(release.standards)

    def can_load(self, member: Member) -> bool:
        return member.state in LOADABLE and self.reaches(member)

    def reaches(self, member: Member) -> bool:
        """Whether the weights are on its nodes."""
        return not self._release.ticket or self._paths.keys() >= set(member.engine.nodes)

    def untried(self) -> dict[str, list[Member]]:
        """By pool, those that could still be loaded."""
        pools, tried = defaultdict(list), set(self.tried)
        for member in self._court.roster:
            if self.can_load(member) and member not in tried:
                pools[member.pool].append(member)
        return pools

    def passing(self, pool: str | None = None) -> list[Member]:
        loaded = (member for member in self.tried if member.state is ReplicaState.RELOADING)
        return [member for member in loaded if pool in (None, member.pool)]

    def objectors(self) -> list[Member]:
        """Those of pools in which none passed, which is what bad weights look like."""
        served = {member.pool for member in self.passing()}
        failed = (member for member in self.tried if member.pool not in served)
        return [member for member in failed if member.state is not ReplicaState.REMOVED]

    def objection(self) -> str | None:
        if failed := self.objectors():
            return "; ".join(f"{member.name}: {member.reason}" for member in failed[:4])
        return None if self.passing() else "no replica could load them"

    async def load(self, members: Iterable[Member]) -> None:
        """Digests, the ledger and the audit, then the canary alone and against the trainer."""
        ends = dict.fromkeys(STAGES, began := time.monotonic())  # a stage ends with its slowest
        await asyncio.gather(*(self._load(member, ends) for member in members))
        if self._referee:
            fresh = {m: self._probes[m] for m in self.judged() if not self._gaps[m]}
            await self._referee.scores(
                probe
                for member, probe in fresh.items()
                if canary.gap_to_trainer(probe, self._referee.known)
                > self._court.limit(member.pool, "trainer_gap")
            )
            for member, probe in fresh.items():
                await self._hold_to_trainer(member, probe, self._referee)
        ends["verify"] = time.monotonic()
        for stage, end in ends.items():
            self.seconds[stage] += max(0.0, end - began)
            began = max(began, end)

    def compare(self) -> None:
        """The canary against like replicas. Call it once all are loaded."""
        for pool in dict.fromkeys(member.pool for member in self.judged()):
            if pool not in self._standards:
                self._hold_to_another_pool(pool)
            if members := self.judged(pool):
                if standard := self._standards.get(pool) or self._elect(members):
                    self._hold_to(standard, members)
                else:
                    self._split(members)

    def canaries(self) -> dict[str, canary.Probe]:
        """By pool, the one that its replicas are held to."""
        return {pool: standard.probe for pool, standard in self._standards.items()}

    async def load_again(self, member: Member, *, scrambled: bool = False) -> canary.Probe:
        """For a replica that another trial, or this one, has passing. Gives its canary."""
        if member.state is ReplicaState.RELOADING:
            await self._reload(member, scrambled=scrambled)
        if member.state is not ReplicaState.RELOADING:
            raise ReplicaLost(f"{member.name}: {member.reason}")
        return await self._probe(member)

    def admit(self) -> None:
        version, self._release.standards = self._release.version, self._standards
        if verified := {member.name: self._figures(member) for member in self.judged()}:
            self._court.event("verified", version=version, replicas=verified)
        for member in self.passing():
            member.version, member.rollouts, member.non_finite = version, 0, 0
            member.failing_prompts.clear()
            self._court.roster.report(member, Event.VERIFIED)

    def dismiss(self) -> None:
        for member in self.passing():
            self._court.roster.report(member, Event.OUTDATED)

    def _figures(self, member: Member) -> dict[str, float]:
        gaps = {kind: round(gap, 6) for kind, gap in self._gaps[member].items()}
        kernel = member.kernel
        return gaps | (
            {"builds": kernel.builds, "conversions": kernel.conversions} if kernel else {}
        )

    async def _load(self, member: Member, ends: dict[str, float]) -> None:
        if not self.can_load(member):
            return
        roster, version = self._court.roster, self._release.version
        cold = version == member.version == 0
        roster.report(member, Event.LOADING)
        self.tried.append(member)
        await drain(member, version, roster, self._court.config)
        ends["drain"] = time.monotonic()
        if member.state is not ReplicaState.RELOADING:
            self.tried.remove(member)  # it was lost before it met these weights
            return
        member.version = None
        with suppress(ReplicaLost):
            if not cold:
                await self._reload(member)
            ends["load"] = time.monotonic()
            if member.state is ReplicaState.RELOADING:
                if defect := canary.defect(probe := await self._probe(member), version):
                    self._fail(member, defect)
                else:
                    self._probes[member] = probe

    async def _probe(self, member: Member) -> canary.Probe:
        court = self._court
        return await court.roster.call(member, "the canary", court.deadline, member.replica.probe)

    async def _reload(self, member: Member, *, scrambled: bool = False) -> None:
        court, release, image = self._court, self._release, None
        if release.ticket:
            paths = {node: self._paths[node] for node in member.engine.nodes}
            image = Image(paths, release.manifest, release.digests, scrambled)
        doing = f"loading version {release.version}"
        reload = partial(member.replica.reload, release.version, image)
        try:
            findings = await court.roster.call(member, doing, court.deadline, reload)
        except RequestRefused as refusal:
            court.roster.report(member, Event.STRANDED, str(refusal))
        else:
            court.guards.examine(member, release.version, findings)

    def judged(self, pool: str | None = None) -> list[Member]:
        return [member for member in self.passing(pool) if member in self._probes]

    async def _hold_to_trainer(self, member: Member, probe: canary.Probe, referee: Referee) -> None:
        scores = referee.known
        gap = canary.gap_to_trainer(probe, scores)
        limit = self._court.limit(member.pool, "trainer_gap")
        if gap > limit:  # the trainer is asked, since a faulty replica would excuse itself
            jittered = await referee.scores([probe], jittered=True)
            noise = canary.trainer_noise(probe, scores, jittered)
            self._gaps[member]["trainer_noise"] = noise
            limit = max(limit, min(limit * noise / canary.USUAL_NOISE, canary.WIDEST_GAP))
        self._hold(member, "trainer_gap", gap, limit, "the trainer's")

    def _elect(self, members: list[Member]) -> Standard | None:
        """The canary that most of them match or, failing that, the one nearest the trainer."""
        probes = [self._probes[member] for member in members]
        limit = self._court.limit(members[0].pool, "peer_gap")
        if len(members) == 1 and not self._referee and self._release.ticket:
            return Standard(probes[0], witness=members[0])
        for probe in probes:
            if 2 * sum(canary.gap_between(probe, other) <= limit for other in probes) > len(probes):
                return Standard(probe)
        if self._referee:
            return Standard(self._probes[min(members, key=lambda m: self._gaps[m]["trainer_gap"])])
        return None

    def _hold_to(self, standard: Standard, members: list[Member]) -> None:
        pool, witness = members[0].pool, standard.witness
        gaps = {m: canary.gap_between(self._probes[m], standard.probe) for m in members}
        agreeing = [m for m, gap in gaps.items() if gap <= self._court.limit(pool, "peer_gap")]
        # One word against another, so all are loaded again. A witness cannot overrule itself.
        if witness and not agreeing and members != [witness]:
            del self._standards[pool]
            self._split([*members, witness])
            return
        self._standards[pool] = standard if agreeing == [witness] else Standard(standard.probe)
        for member, gap in gaps.items():
            self._hold(member, "peer_gap", gap, self._court.limit(pool, "peer_gap"), "its pool's")

    def _hold_to_another_pool(self, pool: str) -> None:
        """For a pool that missed the publish. Other kernels may differ as much as a trainer's."""
        for other, standard in self._release.standards.items():
            if not standard.witness:
                for member in self.judged(pool):
                    gap = canary.gap_between(self._probes[member], standard.probe)
                    limit = max(self._court.limit(name, "trainer_gap") for name in (pool, other))
                    if not gap <= limit:
                        self._fail(member, too_far(gap, f"those of pool {other}", limit))
                return

    def _split(self, members: list[Member]) -> None:
        self.split = True
        for member in dict.fromkeys(members):
            self._fail(member, "its pool disagrees, and no side has a majority")

    def _hold(self, member: Member, kind: str, gap: float, limit: float, whose: str) -> None:
        self._gaps[member][kind] = gap
        if not gap <= limit:
            self._fail(member, too_far(gap, whose, limit))

    def _fail(self, member: Member, detail: str) -> None:
        self._probes.pop(member, None)
        if member.state in (ReplicaState.RELOADING, ReplicaState.SERVING):
            self._court.guards.fail(member, self._release.version, "canary", detail)


def too_far(gap: float, whose: str, limit: float) -> str:
    return f"its logprobs are {gap:.3g} from {whose}, and {limit:.3g} is allowed"
