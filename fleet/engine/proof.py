"""Prove an engine's reload path against the one load that needs no proof: its cold start.

Replicas that share a fault agree with each other, so comparing them could not find it.
"""

from dataclasses import replace

from fleet.config import Pool
from fleet.engine import canary
from fleet.engine.engine import Engine
from fleet.engine.protocol import Findings
from fleet.profiles import PROFILES

SAME = 0.01
"""The gap allowed between two loads of the same weights, on an engine that repeats itself."""


async def prove_reload(engine: Engine, pool: Pool) -> Findings | None:
    """None if the checkpoint itself is unsound, which its canary will report.

    Other weights go in first, since loading the same ones would hide what a load leaves stale.
    """
    cold, again = await engine.probe(), await engine.probe()
    if canary.defect(cold, 0):
        return None
    limit = pool.canary_slack * (
        SAME if canary.identical(cold, again) else PROFILES[pool.profile].peer_gap
    )
    if (findings := await engine.scramble()).violations:
        return findings
    scrambled = await engine.probe()
    findings = await engine.reload(0, None)
    restored = await engine.probe()
    if canary.gap_between(scrambled, cold) <= SAME:
        fault = canary.UNMOVED
    elif defect := canary.defect(restored, 0):
        fault = f"with the checkpoint loaded again, {defect}"
    elif (gap := canary.gap_between(restored, cold)) > limit:
        fault = (
            f"with the checkpoint loaded again, its logprobs are {gap:.3g} from its cold start, "
            f"and {limit:.3g} is allowed"
        )
    else:
        return findings
    return replace(findings, faults={"reload": fault})
