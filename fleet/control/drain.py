"""Empty a replica of its requests, before its weights or the fleet's version change."""

import asyncio
from contextlib import suppress
from functools import partial

from fleet.config import Config
from fleet.control.member import Member
from fleet.control.roster import ReplicaLost, Roster

INTERRUPT_EVERY_SECONDS = 0.25  # for a request that was still on its way


async def drain(member: Member, version: int, roster: Roster, config: Config) -> None:
    """Requests that may go on under `version` are interrupted. The rest finish, by their deadline.

    Admit no more meanwhile.
    """
    interrupt = partial(member.replica.interrupt, version - config.max_staleness)
    while member.in_flight:
        if config.max_staleness and member.version is not None:
            with suppress(ReplicaLost):  # which ends its requests too
                await roster.call(member, "interrupting", config.timeouts.heartbeat, interrupt)
        with suppress(TimeoutError):
            await asyncio.wait_for(member.idle.wait(), INTERRUPT_EVERY_SECONDS)
