"""Check a publish that no trainer vouches for, where replicas that share a fault would agree.

Such a fault makes the canary jump, or leaves it just as it was. One replica of the pool then loads
other weights and the new ones again, and what it finds holds for all that agreed with it.
"""

from contextlib import suppress

from fleet.control.healer import Healer
from fleet.control.member import Member
from fleet.control.release import Release
from fleet.control.roster import ReplicaLost
from fleet.control.trial import Court, Trial, too_far
from fleet.engine import canary
from fleet.errors import PublishRejected


class Proof:
    def __init__(self, court: Court, healer: Healer, trial: Trial, release: Release) -> None:
        self._court, self._healer, self._trial, self._release = court, healer, trial, release

    async def run(self) -> None:
        """Raises PublishRejected if it fails."""
        for pool, probe in self._trial.canaries().items():
            for member in self._trial.judged(pool):
                with suppress(ReplicaLost):  # then the next one tries
                    await self._prove(member, probe)
                    break

    async def _prove(self, member: Member, probe: canary.Probe) -> None:
        last, pool = self._healer.release, member.pool
        if last and pool in last.standards:
            before = last.standards[pool].probe
            if canary.gap_between(probe, before) > self._court.limit(pool, "trainer_gap"):
                # A lasting fault spoils the last version too, and a passing one is gone by now.
                if (trial := await self._healer.trial_of(last, [member])).reaches(member):
                    self._expect(member, last.version, await trial.load_again(member), before)
            elif canary.identical(probe, before) and last.digests != self._release.digests:
                if canary.identical(await self._trial.load_again(member, scrambled=True), probe):
                    self._fail(member, self._release.version, canary.UNMOVED)
            else:
                return
        self._expect(member, self._release.version, await self._trial.load_again(member), probe)

    def _expect(
        self, member: Member, version: int, probe: canary.Probe, earlier: canary.Probe
    ) -> None:
        limit = self._court.limit(member.pool, "peer_gap")
        if defect := canary.defect(probe, version):
            self._fail(member, version, defect)
        elif (gap := canary.gap_between(probe, earlier)) > limit:
            self._fail(member, version, too_far(gap, "those of its earlier load", limit))

    def _fail(self, member: Member, version: int, detail: str) -> None:
        self._court.guards.fail(member, version, "reload", detail)
        if self._court.guards.enforced:
            raise PublishRejected(f"{member.name}: {member.reason}")
