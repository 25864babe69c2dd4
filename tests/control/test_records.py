"""What the run directory says of the checks that ran, and of the replicas' time."""

import pytest

from fleet.engine.protocol import Findings, Violation

pytestmark = pytest.mark.anyio


def passed(rig):
    """By replica, in the last `verified` event."""
    event = rig.events("verified")[-1]
    return {n: {*event["checks"], *own.get("checks", ())} for n, own in event["replicas"].items()}


async def test_only_the_checks_that_ran_are_named(rig):
    loaded = {"digests", "conversion", "audit", "canary", "peers"}
    assert passed(rig)["r-0"] >= loaded | {"reload"}
    await rig.publish(1, trainer=1)
    assert passed(rig)["r-0"] - {"ledger"} == loaded | {"trainer"}
    await rig.publish(2)
    assert all("trainer" not in checks for checks in passed(rig).values())


async def test_a_lone_replica_has_no_gap_to_its_pool(start):
    rig = await start("pools.r.replicas=1")
    await rig.publish(1, trainer=1)
    event = rig.events("verified")[-1]
    assert "peers" not in passed(rig)["r-0"]
    assert (event["replicas"]["r-0"].keys(), event["used"].keys()) == ({"trainer_gap"},) * 2


async def test_a_check_that_failed_while_guards_only_record_is_not_named(start):
    rig = await start("guards=record")
    rig.replicas[1].findings = Findings(violations=(Violation(0, "layer", "w", "it has moved"),))
    await rig.publish(1, trainer=1)
    assert ["audit" in checks for checks in passed(rig).values()] == [True, False]
    rig.replicas[1].findings = Findings()
    await rig.publish(2, trainer=2)
    assert "audit" in passed(rig)["r-1"]


async def test_a_step_names_its_slowest_replica(rig):
    rig.replicas[1].token_seconds = 4
    await rig.generate([[1], [2]])
    await rig.publish()
    usage = rig.steps()[-1]["usage"]
    assert (usage["served"], usage["slowest"]) == (2, "r-1")
    assert (usage["slowest_seconds"], usage["median_seconds"]) == pytest.approx((8, 4.5))
