"""Make replicas ready for a LoRA adapter. vLLM makes room for one only when an engine starts."""

import asyncio

from fleet.control.drain import drain
from fleet.control.health import Event
from fleet.control.member import Member
from fleet.control.release import Release
from fleet.control.roster import Roster
from fleet.control.trial import Court
from fleet.errors import PublishRejected
from fleet.sync.adapter import ranks_of
from fleet.sync.manifest import Manifest
from fleet.types import ReplicaState


def check_adapter(roster: Roster, manifest: Manifest) -> None:
    """Before anything is sent or restarted."""
    modules = ranks_of(manifest)
    for adaptable in {member.info.adaptable for member in roster.staying() if member.info}:
        for module in modules:
            if not adaptable:
                raise PublishRejected("vLLM has no LoRA support for this architecture")
            if module.rpartition(".")[2] not in adaptable:
                raise PublishRejected(
                    f"vLLM cannot adapt {module}. It can adapt: {', '.join(adaptable)}"
                )


async def make_room(court: Court, release: Release) -> None:
    """Restart the replicas that lack it. Their requests finish or wait, as in a reload."""
    roster, rank = court.roster, max(ranks_of(release.manifest).values(), default=0)

    async def restart(member: Member) -> None:
        roster.report(member, Event.LOADING)
        await drain(member, release.version, roster, court.config)
        roster.report(member, Event.RECONFIGURED, f"to make room for an adapter of rank {rank}")

    def has_started() -> bool:
        return all(member.state is not ReplicaState.STARTING for member in roster)

    def lacking() -> list[Member]:
        return [member for member in roster.staying() if member.lora_rank < rank]

    for pool, current in roster.lora_ranks.items():
        roster.lora_ranks[pool] = max(current, rank)
    while lacking():  # again only after a start that failed, and those are capped
        await roster.until(has_started)
        if any(roster.lora_ranks[member.pool] < rank for member in lacking()):
            raise PublishRejected(f"replicas did not start with LoRA. {roster.reasons()}")
        await asyncio.gather(*map(restart, lacking()))
        await roster.until(has_started)
