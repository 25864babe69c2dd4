"""What the coordinator does about live checks, and about conversions that differ."""

import asyncio

import pytest

from fleet.engine.protocol import Converted, Findings
from tests.support.scripted import POISON, settle

pytestmark = pytest.mark.anyio


async def test_a_damaged_replica_is_reloaded_and_its_requests_are_tried_again(rig):
    await rig.publish(9)
    rig.replicas[1].weights, rig.replicas[1].damage = 10, "rank 0: w has changed"
    assert {(r.error, *r.token_ids) for r in await rig.generate(n=8)} == {(None, 9, 9)}
    (failure,) = rig.events("check_failed")
    assert (failure["replica"], failure["check"], failure["detail"][:9]) == (
        "r-1",
        "live",
        "rank 0: w",
    )
    await settle()
    assert (rig.states(), rig.replicas[1].loads) == (["serving"] * 2, [9, 9])


async def test_non_finite_rollouts_that_shared_the_check_are_all_counted(start):
    rig = await start("pools.r.replicas=1")
    replica, delays = rig.replicas[0], iter([0, 0.01, 0.02])
    replica.weights, replica.damage, generate = POISON, "w has changed", replica.generate

    async def one_after_another(request):
        await asyncio.sleep(next(delays, 0))
        return await generate(request)

    replica.generate = one_after_another
    assert [r.error for r in await rig.generate(n=3)] == ["non_finite"] * 3


async def test_damage_that_is_found_while_a_publish_drains_the_replica_voids_its_rollouts(rig):
    rig.replicas[0].damage, rig.replicas[0].weights, rig.replicas[0].token_seconds = "w", 10, 5
    rollouts, _ = await asyncio.gather(rig.generate(n=2), rig.publish(9))
    assert all(r.error is None and 10 not in r.token_ids for r in rollouts)


async def test_such_damage_does_not_cost_a_lone_replica_the_publish(start):
    rig = await start("pools.r.replicas=1")
    rig.replicas[0].damage, rig.replicas[0].token_seconds = "w", 5
    (rollout,), report = await asyncio.gather(rig.generate(), rig.publish(9))
    assert (report.replicas, rollout.token_ids) == (["r-0"], [9, 9])


async def test_where_guards_only_record_damage_is_one_event(start):
    rig = await start("guards=record")
    rig.replicas[0].damage = "w has changed"
    assert {(r.replica, r.error) for r in await rig.generate(n=8)} == {("r-0", None), ("r-1", None)}
    assert rig.failed_checks() == [("r-0", "live")]


def converting(wrong=None, kinds=None):
    """A replica's next conversions are off by the numbers in wrong[name]."""

    def prepare(name, replica):
        reload = replica.reload

        async def convert(*arguments):
            await reload(*arguments)
            error = next((wrong or {}).get(name, iter([])), 0)
            sums = bytes([1] * 8 + [replica.weights + error] * 8)
            return Findings(converted=Converted((kinds or {}).get(name, 0), "a\nb", sums))

        replica.reload = convert

    return prepare


async def test_a_conversion_that_differs_from_the_majoritys_is_named(start):
    rig = await start("pools.r.replicas=3", prepare=converting({"r-0": iter([1])}))
    assert (await rig.publish()).replicas == ["r-1", "r-2"]
    assert [e["detail"] for e in rig.events("check_failed")] == [
        "b differs from that of like replicas"
    ]
    await settle()
    assert rig.states() == ["serving"] * 3


async def test_two_that_differ_both_load_again(start):
    rig = await start(prepare=converting({"r-0": iter([1])}))
    assert (await rig.publish()).replicas == ["r-0", "r-1"]
    assert rig.failed_checks() == [("r-0", "conversion"), ("r-1", "conversion")]


async def test_two_that_keep_differing_are_held_to_a_cold_start(start):
    rig = await start(prepare=converting({"r-0": iter([1, 0] * 3)}))
    assert ((await rig.publish()).replicas, rig.restarts()) == (["r-1"], [0, 1])


async def test_replicas_of_different_kinds_are_not_compared(start):
    rig = await start(prepare=converting({"r-0": iter([1])}, kinds={"r-0": 1}))
    assert (await rig.publish()).replicas == ["r-0", "r-1"]
    assert rig.failed_checks() == []


@pytest.mark.parametrize(("first", "failed"), [(2, ["r-2"]), (1, ["r-0", "r-1"])])
async def test_a_late_joiner_must_match_and_takes_a_lone_source_with_it(start, first, failed):
    rig = await start(f"pools.r.replicas={first}", prepare=converting({failed[-1]: iter([1])}))
    await rig.publish()
    await rig.coordinator.scale(first + 1, None)
    await settle()
    assert rig.failed_checks() == [(name, "conversion") for name in failed]
    assert set(rig.states()) == {"serving"}
