"""A publish: stage, drain, load, verify, and then commit or roll back."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fleet.control.adapters import check_adapter, make_room
from fleet.control.drain import drain
from fleet.control.healer import Healer
from fleet.control.health import LOADABLE, Event
from fleet.control.member import Member
from fleet.control.proof import Proof
from fleet.control.referee import Answer, Question, Referee
from fleet.control.release import Release
from fleet.control.router import Router
from fleet.control.trial import Court, Trial
from fleet.control.waves import load_in_waves
from fleet.errors import PublishRejected
from fleet.runs.writer import RunWriter
from fleet.sync.digests import Digests
from fleet.sync.manifest import Manifest
from fleet.sync.staging import Sent, Staging, Stores
from fleet.sync.transports import Parcel
from fleet.types import PublishReport, ReplicaState


@dataclass
class Pending:
    release: Release
    referee: Referee | None
    sent: Sent = field(default_factory=Sent)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    began: float = field(default_factory=time.monotonic)


class Publisher:
    def __init__(
        self, court: Court, router: Router, stores: Stores, healer: Healer, run: RunWriter
    ) -> None:
        self.version = run.last_version
        """The latest that was committed."""
        self._court, self._roster, self._router = court, court.roster, router
        self._stores, self._healer, self._run = stores, healer, run
        self._settings = court.config.weights
        self._tickets = itertools.count(1)
        self._pending: Pending | None = None

    async def begin(self, manifest: Manifest, refereed: bool, sender: str) -> Staging:
        """Replaces any publish still being staged, so a trainer that died blocks nobody."""
        async with self._healer.turn:
            self.check()
            await self._drop()
            check_adapter(self._roster, manifest)
            release = Release(self.version + 1, next(self._tickets), manifest)
            self._pending = Pending(release, Referee(self._court.deadline) if refereed else None)
            if not self._settings.deltas:
                return await self._stores.begin(release, self._nodes(), sender, None)
            nodes = self._nodes() | {sender}  # its own node keeps the base of its next delta
            return await self._stores.begin(release, nodes, sender, self._healer.release)

    async def write(self, ticket: int, parcels: Mapping[str, Parcel]) -> int:
        seconds = self._court.config.timeouts.reload
        return await self._stores.write(self._staged(ticket).release, parcels, seconds)

    async def reject(self, ticket: int | None, reason: str) -> None:
        self._run.event("publish_rejected", version=self.version, reason=reason)
        async with self._healer.turn:
            if self._pending and self._pending.release.ticket == ticket:
                await self._drop()

    async def commit(self, ticket: int, digests: Digests, sent: Sent) -> PublishReport:
        async with self._healer.turn:
            pending = self._staged(ticket)
            try:
                pending.release.digests, pending.sent = digests, sent
                if reason := sent.failure:
                    self._run.event("transport_failed", transport=sent.transport, reason=reason)
                    sent.transport = "object_store"
                await self._roster.until(lambda: any(m.state in LOADABLE for m in self._roster))
                paths = await self._seal(pending)
                await make_room(self._court, pending.release)
                pending.seconds["stage"] = time.monotonic() - pending.began
                report = await self._install(pending, paths)
            finally:
                await self._drop()
            if not self._settings.rolling:
                return report
            await self._healer.heal()
            serving = [m.name for m in self._roster if m.state is ReplicaState.SERVING]
            return replace(report, replicas=serving)

    async def question(self, ticket: int) -> Question | None:
        """What the trainer must score for the commit to go on. None once that has ended."""
        referee = self._referee(ticket)
        return await referee.question() if referee else None

    def answer(self, ticket: int, answer: Answer) -> None:
        if referee := self._referee(ticket):
            referee.answer(answer)

    def check(self) -> None:
        """Raise if the fleet can do no more work."""
        self._run.check()
        self._roster.check()

    async def _seal(self, pending: Pending) -> dict[str, str]:
        """Meanwhile the trainer scores the last canary, most of which a small step will repeat."""
        sealing = asyncio.create_task(self._stores.seal(pending.release, self._nodes()))
        try:
            if pending.referee and (last := self._healer.release):
                await pending.referee.scores(standard.probe for standard in last.standards.values())
        finally:
            paths = await sealing
        return paths

    async def _install(
        self, pending: Pending, paths: Mapping[str, str], *, again: bool = True
    ) -> PublishReport:
        trial = Trial(self._court, pending.release, paths, pending.referee)
        lost: list[Member] = []
        try:
            await self._load(trial, pending)
            if not trial.objection():
                with self._router.closed():
                    await self._drain_the_rest(pending)
                    if not trial.objection():
                        return self._advance(pending, trial)
            objection, objectors = trial.objection(), trial.objectors()
            if len(objectors) < 2 and all(m.state is ReplicaState.STARTING for m in objectors):
                lost = objectors or [m for m in self._roster if m.state is ReplicaState.STARTING]
        except PublishRejected as rejection:
            objection = str(rejection)
        finally:
            trial.dismiss()
        if touched := [member.name for member in trial.tried]:
            self._run.event("rolled_back", version=self.version, replicas=touched)
        await self._healer.heal()
        # One crash or a disagreement may be a replica's own fault, which would not come twice.
        if not (again and (lost or trial.split)):
            raise PublishRejected(f"the weights did not pass: {objection}")
        await self._roster.until(lambda: all(m.state is not ReplicaState.STARTING for m in lost))
        paths = await self._stores.seal(pending.release, self._nodes())
        return await self._install(pending, paths, again=False)

    async def _load(self, trial: Trial, pending: Pending) -> None:
        in_service = self._healer.release
        irreplaceable = in_service and not self._stores.can_restore(in_service)
        await load_in_waves(
            trial,
            scouting=bool(self._settings.verify_first or irreplaceable),
            rolling=bool(self._settings.rolling and in_service),
        )
        for stage, seconds in trial.seconds.items():
            pending.seconds[stage] += seconds
        if not (trial.objection() or trial.refereed):
            began = time.monotonic()
            await Proof(self._court, self._healer, trial, pending.release).run()
            pending.seconds["verify"] += time.monotonic() - began

    async def _drain_the_rest(self, pending: Pending) -> None:
        """No request outlasts the version that it was admitted under."""
        began, version, config = time.monotonic(), pending.release.version, self._court.config
        busy = [member for member in self._roster if member.in_flight]
        if busy:
            await asyncio.gather(*(drain(m, version, self._roster, config) for m in busy))
        pending.seconds["drain"] += time.monotonic() - began

    def _advance(self, pending: Pending, trial: Trial) -> PublishReport:
        """Without an await, so that no rollout can name a version before it is on record."""
        self.check()
        passing = set(trial.passing())
        report = PublishReport(
            version=pending.release.version,
            step=self._run.step,
            replicas=[member.name for member in self._roster if member in passing],
            bytes=pending.sent.bytes,
            transport=pending.sent.transport,
            seconds=dict(pending.seconds),
        )
        for member in self._roster:
            if member.state is ReplicaState.SERVING:
                missed = None if self._settings.rolling else f"it missed version {report.version}"
                self._roster.report(member, Event.OUTDATED, missed)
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
        return {node for m in self._roster.staying() if m.info for node in m.info.nodes}
