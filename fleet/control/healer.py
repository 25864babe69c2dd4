"""Brings every replica that is stale or quarantined to the version in service."""

import asyncio

from fleet.control.health import Event
from fleet.control.member import Member
from fleet.control.release import Release
from fleet.control.trial import Court, Trial
from fleet.sync.staging import Stores


class Healer:
    def __init__(self, court: Court, stores: Stores, release: Release | None) -> None:
        self.release = release
        """The version in service. A resumed run has none until its first publish."""
        self.turn = asyncio.Lock()
        """Held by whoever loads replicas or changes the version."""
        self._court, self._stores = court, stores

    async def run(self) -> None:
        while True:
            await self._court.roster.until(self._patients)
            async with self.turn:
                await self.heal()

    async def heal(self) -> None:
        """One attempt for each, while the others serve. The caller holds the turn."""
        if not (release := self.release) or not (patients := self._patients()):
            return
        trial = await self.trial_of(release, patients)
        for member in patients:
            if not trial.can_load(member):
                lack = f"its node cannot get version {release.version}, so it awaits a publish"
                self._court.roster.report(member, Event.STRANDED, lack)
        await trial.load(patients)
        trial.compare()
        trial.admit()

    async def trial_of(self, release: Release, members: list[Member]) -> Trial:
        nodes = {node for member in members for node in member.engine.nodes}
        paths = await self._stores.images(release, nodes) if release.ticket else {}
        return Trial(self._court, release, paths, None)

    def _patients(self) -> list[Member]:
        self._court.roster.check()
        return [m for m in self._court.roster if m.health.needs_load] if self.release else []
