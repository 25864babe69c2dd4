"""The reload sequence: stage, close admission, drain, load, commit, reopen."""

import asyncio
import itertools
import time

from fleet.config import Timeouts
from fleet.control.roster import Member, Roster, explain
from fleet.control.router import Router
from fleet.control.staging import Staging
from fleet.errors import FleetError, PublishRejected
from fleet.runs.writer import RunWriter
from fleet.status import PublishReport, ReplicaState
from fleet.weights.buckets import Bucket
from fleet.weights.manifest import Manifest


class Publisher:
    def __init__(self, roster: Roster, router: Router, run: RunWriter, timeouts: Timeouts) -> None:
        self.version = 0
        """The version in service."""
        self._roster, self._router, self._run, self._timeouts = roster, router, run, timeouts
        self._tickets = itertools.count(1)
        self._staging: Staging | None = None
        self._turn = asyncio.Lock()

    async def begin(self, manifest: Manifest) -> int:
        """Replaces any publish still being staged, so a trainer that died blocks nobody."""
        async with self._turn:
            self._run.check()
            if not (stores := [member.store for member in self._roster.alive()]):
                raise FleetError(f"no replica is in service. {self._roster.failures()}")
            self._staging = Staging(next(self._tickets), manifest, stores, self._timeouts)
            await self._staging.begin()
            return self._staging.ticket

    async def write(self, ticket: int, bucket: Bucket) -> None:
        await self._staged(ticket).write(bucket)

    async def reject(self, ticket: int | None, reason: str) -> None:
        self._run.event("publish_rejected", version=self.version, reason=reason)
        async with self._turn:
            if (staging := self._staging) and staging.ticket == ticket:
                self._staging = None
                await staging.discard()

    async def commit(self, ticket: int) -> PublishReport:
        async with self._turn:
            staging = self._staged(ticket)
            images = await staging.seal()
            self._staging = None
            staged = time.monotonic()
            with self._router.closed():
                await self._router.drained()
                drained = time.monotonic()
                await asyncio.gather(
                    *(self._load(m, staging, images.get(m.store)) for m in self._roster.alive())
                )
                seconds = {
                    "stage": staged - staging.began,
                    "drain": drained - staged,
                    "load": time.monotonic() - drained,
                }
                report = self._advance(staging.nbytes, seconds)
            await staging.commit()
            for reason in staging.lost.values():
                self._run.event("store_failed", reason=reason)
            return report

    def _staged(self, ticket: int) -> Staging:
        if self._staging is None or self._staging.ticket != ticket:
            raise PublishRejected("a newer publish began before this one was whole")
        return self._staging

    async def _load(self, member: Member, staging: Staging, image: str | None) -> None:
        """Ends with the replica on the next version or out of service."""
        if image is None:
            return self._roster.fail(member, staging.lost[member.store])
        version = self.version + 1
        self._roster.update(member, state=ReplicaState.RELOADING)
        try:
            async with asyncio.timeout(staging.deadline):
                findings = await member.replica.reload(version, image, staging.manifest)
        except Exception as error:
            self._roster.fail(
                member, explain(error, f"loading version {version}", staging.deadline)
            )
        else:
            self._roster.admit(member, version, findings)

    def _advance(self, nbytes: int, seconds: dict[str, float]) -> PublishReport:
        self._run.check()
        if not (serving := [member.name for member in self._roster.alive()]):
            raise FleetError(f"no replica is left in service. {self._roster.failures()}")
        # Before anything that can fail: the replicas are on the new version whatever follows.
        previous, self.version = self.version, self.version + 1
        report = PublishReport(
            version=self.version,
            step=self._run.step,
            replicas=serving,
            bytes=nbytes,
            seconds=seconds,
        )
        self._run.event("published", **vars(report))
        self._run.end_step(previous, seconds)
        return report
