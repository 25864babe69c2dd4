"""Looks after each replica's process: starts it, takes its pulse, restarts it and lets it go."""

import asyncio
from contextlib import suppress

from fleet.config import Timeouts
from fleet.control.guards import Guards
from fleet.control.health import GONE, Event
from fleet.control.member import Member
from fleet.control.protocol import Hardware
from fleet.control.roster import ReplicaLost, Roster
from fleet.runs.writer import RunWriter
from fleet.status import ReplicaState

BEAT_SECONDS = 2.0
# A reload has a deadline of its own, and a ping would only queue behind it.
WATCHED = {ReplicaState.STALE, ReplicaState.SERVING, ReplicaState.DRAINING}


class Keeper:
    def __init__(
        self, roster: Roster, guards: Guards, hardware: Hardware, run: RunWriter, limits: Timeouts
    ) -> None:
        self._roster, self._guards, self._hardware = roster, guards, hardware
        self._run, self._limits = run, limits

    async def keep(self, member: Member) -> None:
        """Until it has failed for good or been removed."""
        while member.state not in GONE and not self._roster.halted:
            member.changed.clear()
            with suppress(ReplicaLost):  # its health says what comes next
                if member.state is ReplicaState.STARTING:
                    await self._start(member)
                elif member.state is ReplicaState.DRAINING and not member.in_flight:
                    self._roster.report(member, Event.DRAINED, "the pool was scaled down")
                else:
                    await self._beat(member)
        if member.state in GONE:
            await self._hardware.release(member.name, gently=False)

    async def _start(self, member: Member) -> None:
        member.replica = self._hardware.launch(member.pool, member.name, member.health.restarts)
        term = member.term
        info = await self._roster.call(member, "starting", self._limits.start, member.replica.start)
        self._run.event(
            "replica_started",
            replica=member.name,
            profile=member.profile,
            pid=info.pid,
            node=info.address,
        )
        member.kernel = None
        self._guards.examine(member, 0, info.findings)
        if member.term == term:
            member.info, member.version = info, 0
            self._roster.report(member, Event.STARTED)

    async def _beat(self, member: Member) -> None:
        try:
            async with asyncio.timeout(BEAT_SECONDS):
                await member.changed.wait()
        except TimeoutError:
            if member.state in WATCHED or member.in_flight:
                ping = member.replica.ping
                await self._roster.call(member, "a heartbeat", self._limits.heartbeat, ping)
