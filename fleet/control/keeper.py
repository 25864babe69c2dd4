"""Looks after each replica's process: starts it, takes its pulse, restarts it and lets it go."""

import asyncio
from contextlib import suppress
from functools import partial

from fleet.config import Config
from fleet.control.guards import Guards
from fleet.control.health import GONE, Event
from fleet.control.member import Member
from fleet.control.protocol import Hardware
from fleet.control.roster import ReplicaLost, Roster
from fleet.runs.writer import RunWriter
from fleet.types import ReplicaState

BEAT_SECONDS = 2.0
# A reload has a deadline of its own, and a ping would only queue behind it.
WATCHED = {ReplicaState.STALE, ReplicaState.SERVING, ReplicaState.DRAINING}


class Keeper:
    def __init__(
        self, roster: Roster, guards: Guards, hardware: Hardware, run: RunWriter, config: Config
    ) -> None:
        self._roster, self._guards, self._hardware = roster, guards, hardware
        self._run, self._limits = run, config.timeouts
        roster.lora_ranks = dict.fromkeys(config.pools, config.lora.rank if config.lora else 0)
        self._known_to_start = dict(roster.lora_ranks)
        self._begun: set[str] = set()
        """Pools. The first engine's proof holds for the rest: if it fails, so does the start."""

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
        ranks, pool = self._roster.lora_ranks, member.pool
        rank = member.lora_rank = ranks[pool]
        unproven = pool not in self._begun or rank > self._known_to_start[pool]
        self._begun.add(pool)
        try:
            # Where guards only record, it would go on to serve what a failed proof had spoiled.
            await self._start_engine(member, unproven and self._guards.enforced)
        except ReplicaLost:
            if rank > self._known_to_start[pool]:  # an adapter must not cost a pool its engines
                ranks[pool] = self._known_to_start[pool]
        else:
            self._known_to_start[pool] = max(self._known_to_start[pool], rank)
            ranks[pool] = max(ranks[pool], rank)
            self._roster.report(member, Event.STARTED)

    async def _start_engine(self, member: Member, prove: bool) -> None:
        member.replica = self._hardware.launch(member.pool, member.name, member.health.restarts)
        start, term = partial(member.replica.start, member.lora_rank, prove), member.term
        info = await self._roster.call(member, "starting", self._limits.start, start)
        self._run.event(
            "replica_started",
            replica=member.name,
            profile=member.profile,
            pid=info.pid,
            node=info.address,
        )
        member.kernel = None
        self._guards.examine(member, 0, info.findings)
        if member.term != term:
            raise ReplicaLost(f"{member.name}: {member.reason}")
        member.info, member.version = info, 0

    async def _beat(self, member: Member) -> None:
        try:
            async with asyncio.timeout(BEAT_SECONDS):
                await member.changed.wait()
        except TimeoutError:
            if member.state in WATCHED or member.in_flight:
                ping = member.replica.ping
                await self._roster.call(member, "a heartbeat", self._limits.heartbeat, ping)
