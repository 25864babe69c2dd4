"""Which replicas exist, and the one place where their health changes."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterator
from typing import TypeVar

from fleet.config import Recovery
from fleet.control.health import GONE, Event
from fleet.control.member import Member
from fleet.control.protocol import Events
from fleet.errors import FleetError, RequestRefused, describe
from fleet.types import ReplicaState

T = TypeVar("T")


class ReplicaLost(FleetError):
    """The replica left service during a call. The roster already knows."""


class Roster:
    def __init__(self, recovery: Recovery, event: Events) -> None:
        self.members: list[Member] = []
        self.halted: str | None = None
        """Why the fleet does no more work."""
        self.lora_ranks: dict[str, int] = {}
        """By pool, the largest adapter that an engine is started with room for. 0 for none."""
        self.on_change: Callable[[Member | None], None] = lambda _: None
        self._recovery, self._event = recovery, event
        self._changed = asyncio.Event()

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members)

    def staying(self) -> list[Member]:
        """Those that serve, or may again."""
        return [m for m in self.members if m.state not in (*GONE, ReplicaState.DRAINING)]

    def may_serve(self, pools: Container[str]) -> bool:
        """Whether a request may wait for a replica of these pools."""
        return not self.halted and any(m.pool in pools and m.health.may_serve for m in self.members)

    def report(self, member: Member, event: Event, reason: str | None = None) -> None:
        before = member.health
        member.health = before.after(event, self._recovery.max_restarts)
        if member.health == before or self.halted:
            return self._notify(member)
        if event in (Event.SUSPECT, Event.BROKEN, Event.RECONFIGURED) or member.state in GONE:
            member.end_term()
        if member.state is ReplicaState.FAILED and before.proven:
            reason = f"{reason}, after {before.restarts} restart(s)"
        if reason:
            member.reason = reason
            planned = {"planned": True} if event is Event.RECONFIGURED else {}
            self._event(_event_name(member), replica=member.name, reason=reason, **planned)
        elif member.state is ReplicaState.SERVING and member.reason:
            member.reason = None
            self._event("replica_readmitted", replica=member.name, version=member.version)
        if member.state is ReplicaState.FAILED:
            self._require_minimum()
        self._notify(member)

    async def call(
        self, member: Member, doing: str, seconds: float, call: Callable[[], Awaitable[T]]
    ) -> T:
        """Ends early if the replica leaves service. A failure or an overrun takes it out."""
        term = member.term
        try:
            async with asyncio.timeout(seconds) as deadline:
                member.deadlines.add(deadline)
                try:
                    return await call()
                finally:
                    member.deadlines.remove(deadline)
        except RequestRefused:
            raise
        except Exception as error:
            if member.term == term:
                self.report(member, Event.BROKEN, explain(error, doing, seconds))
            raise ReplicaLost(f"{member.name}: {member.reason}") from error

    async def until(self, condition: Callable[[], object]) -> None:
        """For what starts and loads bring about. Those have deadlines, and are capped in number."""
        while not condition():
            self.check()
            await self._changed.wait()

    def halt(self, reason: str) -> None:
        if not self.halted:
            self.halted = reason
            self._notify()

    def check(self) -> None:
        if self.halted:
            raise FleetError(self.halted)

    def reasons(self) -> str:
        out = (m for m in self.members if m.reason and m.state is not ReplicaState.REMOVED)
        return "; ".join(f"{member.name}: {member.reason}" for member in out)

    def _require_minimum(self) -> None:
        if (left := len(self.staying())) < (minimum := self._recovery.min_replicas):
            self.halt(
                f"the fleet has stopped: {left} replica(s) can still serve, and "
                f"recovery.min_replicas is {minimum}. {self.reasons()}"
            )
            self._event("halted", reason=self.halted)

    def _notify(self, member: Member | None = None) -> None:
        if member:
            member.changed.set()
        self._changed.set()
        self._changed = asyncio.Event()
        self.on_change(member)


def _event_name(member: Member) -> str:
    restarting = member.state is ReplicaState.STARTING
    return "replica_restarting" if restarting else f"replica_{member.state}"


def explain(error: Exception, doing: str, deadline: float) -> str:
    if isinstance(error, TimeoutError):
        return f"{doing} took more than {deadline:.3g} s"
    return f"{doing} failed: {describe(error)}"
