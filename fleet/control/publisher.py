"""A publish: stage, close admission, drain, load, verify, and then commit or roll back."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from fleet.control.healer import Healer
from fleet.control.health import LOADABLE, Event
from fleet.control.member import Member
from fleet.control.referee import Answer, Question, Referee
from fleet.control.release import Release
from fleet.control.router import Router
from fleet.control.stores import Stores
from fleet.control.trial import Court, Trial
from fleet.errors import PublishRejected
from fleet.runs.writer import RunWriter
from fleet.status import PublishReport, ReplicaState
from fleet.weights.buckets import Bucket
from fleet.weights.digests import Digests
from fleet.weights.manifest import Manifest, payload_bytes


@dataclass
class Pending:
    release: Release
    referee: Referee | None
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    began: float = field(default_factory=time.monotonic)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[stage] += time.monotonic() - began


class Publisher:
    def __init__(
        self, court: Court, router: Router, stores: Stores, healer: Healer, run: RunWriter
    ) -> None:
        self.version = run.last_version
        """The latest that was committed."""
        self._court, self._roster, self._router = court, court.roster, router
        self._stores, self._healer, self._run = stores, healer, run
        self._tickets = itertools.count(1)
        self._pending: Pending | None = None

    async def begin(self, manifest: Manifest, refereed: bool) -> int:
        """Replaces any publish still being staged, so a trainer that died blocks nobody."""
        async with self._healer.turn:
            self._check()
            await self._drop()
            release = Release(self.version + 1, next(self._tickets), manifest)
            self._pending = Pending(release, Referee(self._court.deadline) if refereed else None)
            await self._stores.begin(release, self._nodes())
            return release.ticket

    async def write(self, ticket: int, bucket: Bucket) -> None:
        await self._stores.write(self._staged(ticket).release, bucket)

    async def reject(self, ticket: int | None, reason: str) -> None:
        self._run.event("publish_rejected", version=self.version, reason=reason)
        async with self._healer.turn:
            if self._pending and self._pending.release.ticket == ticket:
                await self._drop()

    async def commit(self, ticket: int, digests: Digests) -> PublishReport:
        async with self._healer.turn:
            pending = self._staged(ticket)
            try:
                pending.release.digests = digests
                await self._roster.until(lambda: any(m.state in LOADABLE for m in self._roster))
                paths = await self._stores.seal(pending.release, self._nodes())
                pending.seconds["stage"] = time.monotonic() - pending.began
                return await self._install(pending, paths)
            finally:
                await self._drop()

    async def question(self, ticket: int) -> Question | None:
        """What the trainer must score for the commit to go on. None once that has ended."""
        referee = self._referee(ticket)
        return await referee.question() if referee else None

    def answer(self, ticket: int, answer: Answer) -> None:
        if referee := self._referee(ticket):
            referee.answer(answer)

    async def _install(
        self, pending: Pending, paths: Mapping[str, str], *, again: bool = True
    ) -> PublishReport:
        trial = Trial(self._court, pending.release, paths, pending.referee)
        lost: list[Member] = []
        with self._router.closed():
            try:
                with pending.timing("drain"):
                    await self._router.drained()
                with pending.timing("load"):
                    await self._load(trial)
                if not (objection := trial.objection()):
                    return self._advance(pending, trial)
                if all(member.state is ReplicaState.STARTING for member in trial.objectors()):
                    lost = trial.objectors()
            except PublishRejected as rejection:
                objection = str(rejection)
            finally:
                trial.dismiss()
        await self._healer.heal()
        # A crash or a disagreement may be a replica's own fault, which would not come twice.
        if not (again and (lost or trial.split)):
            raise PublishRejected(f"the weights did not pass: {objection}")
        await self._roster.until(lambda: all(m.state is not ReplicaState.STARTING for m in lost))
        paths = await self._stores.seal(pending.release, self._nodes())
        return await self._install(pending, paths, again=False)

    async def _load(self, trial: Trial) -> None:
        in_service = self._healer.release
        irreplaceable = in_service and not self._stores.can_restore(in_service)
        if self._court.config.weights.verify_first or irreplaceable:
            await trial.load(self._scouts(trial, spare=0))
            await trial.load(self._scouts(trial, spare=1))  # the first may have been at fault
            if trial.objection():
                return
        await trial.load([member for member in self._roster if member not in trial.tried])
        trial.compare()

    def _scouts(self, trial: Trial, spare: int) -> list[Member]:
        """One for each pool that has none passing, if that leaves `spare` others untouched."""
        pools = defaultdict(list)
        for member in self._roster:
            if trial.can_load(member) and member not in trial.tried:
                pools[member.pool].append(member)
        return [m[0] for pool, m in pools.items() if len(m) > spare and not trial.passing(pool)]

    def _advance(self, pending: Pending, trial: Trial) -> PublishReport:
        """Without an await, so that no rollout can name a version before it is on record."""
        self._check()
        report = PublishReport(
            version=pending.release.version,
            step=self._run.step,
            replicas=[member.name for member in self._roster if member in trial.passing()],
            bytes=payload_bytes(pending.release.manifest),
            seconds=dict(pending.seconds),
        )
        for member in self._roster:
            if member.state is ReplicaState.SERVING:
                self._roster.report(member, Event.OUTDATED, f"it missed version {report.version}")
            elif member.health.stranded:
                self._roster.report(member, Event.OUTDATED)
        resuming, previous = self._healer.release is None, self.version
        self._healer.release, self.version = pending.release, report.version
        trial.admit()
        self._run.event("published", **vars(report))
        if not resuming:
            self._run.end_step(previous, report.seconds, published=True)
        self._run.check()
        return report

    async def _drop(self) -> None:
        if pending := self._pending:
            self._pending = None
            if pending.referee:
                pending.referee.dismiss()
            await self._stores.keep(self._healer.release)

    def _staged(self, ticket: int) -> Pending:
        if self._pending is None or self._pending.release.ticket != ticket:
            raise PublishRejected("a newer publish began before this one was whole")
        return self._pending

    def _referee(self, ticket: int) -> Referee | None:
        pending = self._pending
        return pending.referee if pending and pending.release.ticket == ticket else None

    def _nodes(self) -> set[str]:
        return {member.info.node for member in self._roster.staying() if member.info}

    def _check(self) -> None:
        self._run.check()
        self._roster.check()
