"""What follows when a check fails: an event always, and action unless the guards only record."""

from dataclasses import asdict, replace

from fleet.config import Config
from fleet.control.health import Event
from fleet.control.member import Member
from fleet.control.protocol import Events
from fleet.control.roster import Roster
from fleet.engine.protocol import Findings
from fleet.types import ErrorKind, KernelStatus, ReplicaState, Rollout

VIOLATIONS_RECORDED = 20


class Guards:
    def __init__(self, config: Config, roster: Roster, event: Events) -> None:
        self.enforced = config.guards == "enforce"
        self._max_non_finite = config.recovery.max_non_finite
        self._roster, self._event = roster, event
        self._reloaded_for: dict[Member, int] = {}

    def fail(self, member: Member, version: int, check: str, detail: str) -> None:
        self._event(
            "check_failed", replica=member.name, version=version, check=check, detail=detail
        )
        if self.enforced:
            # A captured graph that reads a stale address is beyond the reach of any reload.
            broken = check == "audit" or member.state is ReplicaState.STARTING
            event = Event.BROKEN if broken else Event.SUSPECT
            self._roster.report(member, event, f"version {version} failed the {check}: {detail}")

    def examine(self, member: Member, version: int, findings: Findings) -> None:
        """What the workers found in a load."""
        before, member.kernel, violations = member.kernel, findings.kernel, findings.violations
        if violations or _without_counts(before) != _without_counts(member.kernel):
            self._event(
                "audited",
                replica=member.name,
                version=version,
                kernel=member.kernel and asdict(member.kernel),
                violation_count=len(violations),
                violations=[asdict(violation) for violation in violations[:VIOLATIONS_RECORDED]],
            )
        for check, detail in findings.faults.items():
            self.fail(member, version, check, detail)
        if violations:
            more = f" (and {len(violations) - 1} more)" if len(violations) > 1 else ""
            self.fail(member, version, "audit", f"{violations[0]}{more}")

    def count(self, member: Member, version: int, rollout: Rollout) -> None:
        """Non-finite rollouts that its peers share are the weights' doing, not the replica's."""
        member.rollouts += 1
        if rollout.error is not ErrorKind.NON_FINITE:
            return
        member.non_finite += 1
        member.failing_prompts.add(hash(tuple(rollout.prompt_ids)))
        if not self.enforced or member.non_finite <= self._max_non_finite:
            return
        peers = [m for m in self._roster.staying() if m.pool == member.pool and m is not member]
        theirs = sum(m.non_finite for m in peers) / max(1, sum(m.rollouts for m in peers))
        # What outlasts a reload may well be a prompt's doing, whose samples all go to one replica.
        unproven = not peers or len(member.failing_prompts) <= self._max_non_finite
        excused = unproven and self._reloaded_for.get(member) == version
        stands_out = member.non_finite > 2 * theirs * member.rollouts
        if member.state is ReplicaState.SERVING and stands_out and not excused:
            self._reloaded_for[member] = version
            detail = f"{member.non_finite} of its {member.rollouts} rollouts were not finite"
            self.fail(member, version, "rollouts", detail)


def _without_counts(kernel: KernelStatus | None) -> KernelStatus | None:
    """The `verified` event has those, so that a routine reload is one line for the whole fleet."""
    return kernel and replace(kernel, builds=0, conversions=0)
