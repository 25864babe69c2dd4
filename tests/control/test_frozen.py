"""Frozen pools, on scripted replicas."""

import asyncio

import pytest

from fleet import FleetError, PublishRejected
from fleet.engine.protocol import CHANGED, Converted, Findings
from tests.support.scripted import POISON, crash, settle

pytestmark = pytest.mark.anyio

JUDGE = "pools.judge.model=other", "pools.judge.profile=nvfp4"


@pytest.fixture
async def rig(start):
    rig = await start(*JUDGE)
    rig.judge = rig.hardware.replicas["judge-0"]
    return rig


async def judged(rig):
    rollouts = await rig.generate(pool="judge", tag="judge", n=2)
    return {(r.error, r.replica, *r.token_ids, *r.weight_versions) for r in rollouts}


SOUND = {(None, "judge-0", 0, 0, 0, 0)}


async def test_no_publish_or_rollback_touches_it(rig):
    assert (await rig.publish(5, adapter=("q_proj", 8))).replicas == ["r-0", "r-1"]
    with pytest.raises(PublishRejected):
        await rig.publish(POISON)
    assert await judged(rig) == SOUND and rig.judge.loads == []
    assert await rig.score([[1, 2]], "judge") == (0, [[-1.0]])
    assert (rig.restarts()[2], rig.judge.lora_rank) == (0, 0)
    assert rig.hardware.stores["judge-0"].killed


async def test_a_call_without_a_pool_goes_to_the_policy_and_its_counts_are_apart(rig):
    assert {r.replica for r in await rig.generate(n=16)} == {"r-0", "r-1"}
    await judged(rig)
    await rig.publish()
    (step,) = rig.steps()
    assert (step["rollouts"], [*step["replicas"]]) == (16, ["r-0", "r-1"])
    assert step["tags"]["judge"]["replicas"]["judge-0"]["rollouts"] == 2


async def test_its_work_holds_up_no_publish(rig):
    async def slow(_):
        await rig.judge.unblocked.wait()
        return [-1.0]

    rig.judge.unblocked.clear()
    rig.judge.score = slow
    calls = asyncio.gather(judged(rig), rig.score([[1, 2]], "judge"))
    await asyncio.sleep(2)
    await asyncio.wait_for(rig.publish(), 60)
    rig.judge.unblocked.set()
    assert await calls == [SOUND, (0, [[-1.0]])]


async def test_it_restarts_and_grows_on_its_own_model(rig):
    await rig.publish(5)
    rig.judge.fail(crash)
    assert await judged(rig) == SOUND
    status = await rig.coordinator.scale(2, "judge")
    assert [(r.version, r.frozen) for r in status.replicas] == [(1, False)] * 2 + [(0, True)] * 2


async def test_changed_weights_void_its_rollouts_and_only_a_restart_mends_them(rig):
    async def renew(*_):
        return Findings(faults={CHANGED: "w has changed"})

    rig.judge.damage, rig.judge.weights, rig.judge.reload = "w has changed", 9, renew
    assert await judged(rig) == SOUND
    assert rig.failed_checks() == [("judge-0", "live"), ("judge-0", CHANGED)]


async def test_a_restart_on_other_files_never_serves_and_the_policy_goes_on(start):
    def holding(value):
        def prepare(_, replica):
            replica.findings = Findings(converted=Converted(0, "w", bytes([value] * 8)))

        return prepare

    rig = await start(*JUDGE, prepare=holding(1))
    rig.hardware.prepare = holding(2)
    rig.hardware.replicas["judge-0"].fail(crash)
    await settle()
    assert rig.states() == ["serving", "serving", "failed"]
    with pytest.raises(FleetError, match="judge-0"):
        await judged(rig)
    assert (await rig.publish()).replicas == ["r-0", "r-1"]


async def test_it_does_not_keep_a_fleet_without_a_policy_alive(start):
    rig = await start(*JUDGE, "recovery.max_restarts=0", "pools.r.replicas=1")
    rig.replicas[0].fail(crash)
    await settle()
    assert "0 replica(s) can still serve" in rig.coordinator.status().halted


async def test_it_serves_before_a_resumed_run_has_weights(start):
    first = await start(*JUDGE)
    await first.publish()
    await first.close()
    assert await judged(await start(*JUDGE, "resume=true")) == SOUND
