import asyncio
from dataclasses import replace

import pytest

from fleet import ErrorKind, FleetError, Rollout
from fleet.control import replicas
from tests.support.scripted import POISON, crash, hang, settle

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


@pytest.mark.parametrize("fault", [crash, hang])
async def test_the_requests_of_a_dead_or_frozen_replica_are_retried_elsewhere(rig, fault):
    await rig.publish(9)
    (lost := rig.replicas[0]).fail(fault)
    began = asyncio.get_running_loop().time()
    assert {(r.replica, r.error) for r in await rig.generate(n=8)} == {("r-1", None)}
    assert asyncio.get_running_loop().time() - began < 400  # by its pulse, not their deadline
    await settle()
    assert {(r.replica, r.token_ids[0]) for r in await rig.generate(n=2)} == {
        ("r-0", 9),
        ("r-1", 9),
    }
    await rig.publish()
    step = rig.steps()[-1]
    assert (step["rollouts"], step["errors"], step["retried"]) == (10, {}, {"replica_lost": 4})
    assert step["replicas"]["r-0"]["retried"] == {"replica_lost": 4}
    assert lost.stopped
    assert [(e["replica"], e["version"]) for e in rig.events("replica_readmitted")] == [("r-0", 1)]


async def test_a_replica_that_answers_pings_but_no_request_is_replaced(rig):
    rig.replicas[0].generate = hang
    assert {r.error for r in await rig.generate(n=2)} == {None}
    assert "generating took more than" in rig.events("replica_restarting")[0]["reason"]


async def test_an_idle_replica_that_dies_is_noticed(rig):
    rig.replicas[0].fail(crash)
    await asyncio.sleep(2 * replicas.HEARTBEAT_EVERY_SECONDS)
    assert rig.states() == ["starting", "serving"]


async def test_requests_and_publishes_wait_for_the_last_replica_to_come_back(start):
    rig = await start("pools.r.replicas=1")
    rig.replicas[0].fail(crash)
    assert [r.error for r in await rig.generate(n=6)] == [None] * 6
    rig.replicas[0].fail(crash)
    await asyncio.sleep(2 * replicas.HEARTBEAT_EVERY_SECONDS)
    assert (await rig.publish()).replicas == ["r-0"]


async def test_a_score_is_retried_too(rig):
    rig.replicas[0].fail(crash)
    assert await rig.score([[1, 2]] * 2) == (0, [[-1.0]] * 2)


async def test_a_request_that_kills_its_replicas_gets_three_of_them(start):
    def prepare(_, replica):
        replica.generate = crash

    rig = await start("pools.r.replicas=5", prepare=prepare)
    assert [r.error for r in await rig.generate()] == ["crashed_engine"]
    assert sum(rig.restarts()) == 3


async def test_restarts_are_capped(start):
    def prepare(name, replica):
        if name == "r-0":
            replica.ping = crash

    rig = await start("recovery.max_restarts=2", prepare=prepare)
    await settle()
    assert (rig.states(), rig.restarts()) == (["failed", "serving"], [2, 0])
    assert rig.events("replica_failed")[0]["reason"].endswith("after 2 restart(s)")
    assert rig.replicas[0].stopped


async def test_the_fleet_stops_below_its_minimum(start):
    rig = await start("recovery.max_restarts=0", "recovery.min_replicas=2")
    rig.replicas[0].fail(crash)
    assert len(await rig.generate(n=20)) == 20
    for call in (rig.generate, rig.publish):
        with pytest.raises(FleetError, match=r"min_replicas is 2\. r-0: .*planted crash"):
            await call()


async def test_a_replica_with_too_many_non_finite_rollouts_is_reloaded(rig):
    rig.replicas[0].weights = POISON
    rollouts = await rig.generate(n=100)
    marked = [r for r in rollouts if r.error]
    assert {(r.replica, r.error) for r in marked} == {("r-0", "non_finite")}
    assert 9 <= len(marked) <= 12  # and those that were finishing beside the ninth
    await rig.publish()
    assert rig.steps()[0]["non_finite"] == len(marked)
    assert "non_finite" not in rig.steps()[0]["retried"]
    assert (rig.failed_checks(), rig.restarts()) == ([("r-0", "rollouts")], [0, 0])


async def test_non_finite_rollouts_that_every_replica_gives_blame_none(rig):
    for replica in rig.replicas:
        replica.weights = POISON
    assert {r.error for r in await rig.generate(n=100)} == {"non_finite"}
    assert rig.failed_checks() == []


async def test_prompts_that_give_nan_cost_a_lone_replica_one_reload(start):
    rig = await start("pools.r.replicas=1")

    async def nan(request):
        return Rollout(prompt_ids=request.begun.prompt_ids, error=ErrorKind.NON_FINITE)

    rig.replicas[0].generate = nan
    assert {r.error for r in await rig.generate(n=400)} == {"non_finite"}
    assert (rig.failed_checks(), rig.restarts()) == ([("r-0", "rollouts")], [0])


@pytest.mark.parametrize(("prompts", "restarted"), [(1, False), (100, True)])
async def test_nan_that_outlasts_a_reload_counts_only_on_many_prompts(rig, prompts, restarted):
    async def nan(request):
        return Rollout(prompt_ids=request.begun.prompt_ids, error=ErrorKind.NON_FINITE)

    rig.replicas[0].generate = nan
    for _ in range(5):
        await rig.generate([[1 + index % prompts] for index in range(100)])
        await settle()
    assert rig.restarts() == [restarted, 0]


async def test_a_replica_that_reloads_do_not_mend_is_restarted(rig):
    rig.replicas[0].skips = 99
    await rig.publish(9, trainer=9)
    await settle()
    assert rig.failed_checks() == [("r-0", "canary")] * 3
    assert (rig.states(), rig.restarts(), rig.replicas[0].weights) == (["serving"] * 2, [1, 0], 9)


async def test_tokens_labelled_with_another_version_are_never_returned(rig):
    rig.replicas[1].version = 3
    assert {(r.error, *r.weight_versions) for r in await rig.generate(n=2)} == {(None, 0, 0)}
    await rig.publish()
    assert rig.steps()[0]["retried"] == {"wrong_version": 1}


async def test_a_result_that_arrives_as_its_replica_is_quarantined_is_not_trusted(start):
    rig = await start("pools.r.replicas=1")
    generate, labels = rig.replicas[0].generate, iter([3])

    async def mislabel_the_first(request):
        return replace(await generate(request), weight_versions=[next(labels, 0)] * 2)

    rig.replicas[0].generate = mislabel_the_first
    await rig.generate(n=2)
    await rig.publish()
    assert rig.steps()[0]["retried"] == {"wrong_version": 1, "replica_lost": 1}


async def test_a_fault_of_the_coordinators_own_leaves_nobody_waiting(rig):
    rig.hardware.prepare = lambda *_: 1 / 0
    for replica in rig.replicas:
        replica.fail(crash)
    (rollout,) = await rig.generate()
    assert "the coordinator failed: ZeroDivisionError" in rollout.error_detail


async def test_a_resumed_run_serves_nothing_until_it_is_given_weights(start):
    rig = await start()
    await rig.generate()
    await rig.publish()
    await rig.close()
    for version in (2, 3):  # the second follows a run that ended no step
        rig = await start("resume=true")
        with pytest.raises(FleetError, match="publish your checkpoint first"):
            await rig.generate()
        rig.replicas[0].reload = crash
        assert (await rig.publish(9)).version == version
        await settle()
        assert rig.states() == ["serving"] * 2
        if version == 2:
            await rig.close()
    assert [r.token_ids[0] for r in await rig.generate(n=2)] == [9, 9]
    await rig.publish()
    steps = [(s["step"], s["weight_version"], s["calls"]) for s in rig.steps()]
    assert steps == [(1, 0, 1), (2, 3, 2)]
