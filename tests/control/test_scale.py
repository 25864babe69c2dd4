import asyncio

import pytest

from fleet import FleetError
from tests.support.scripted import crash, settle

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


async def test_a_new_replica_joins_on_the_version_in_service(rig):
    await rig.publish(9)
    status = await rig.coordinator.scale(3, None)
    assert [(r.name, r.state, r.version) for r in status.replicas][-1] == ("r-2", "serving", 1)
    assert {(r.replica, r.token_ids[0]) for r in await rig.generate(n=3)} == {
        (f"r-{index}", 9) for index in range(3)
    }


async def test_a_new_replica_is_held_to_the_canary_of_its_pool(rig):
    await rig.publish(9)
    rig.hardware.prepare = lambda _, replica: setattr(replica, "skips", 99)
    with pytest.raises(FleetError, match=r"r-2: .*from its pool's.*r-2\.log"):
        await rig.coordinator.scale(3, None)
    assert rig.states() == ["serving", "serving", "failed"]


async def test_a_surplus_replica_finishes_its_requests_and_takes_no_more(rig):
    (surplus := rig.replicas[1]).unblocked.clear()
    generating = asyncio.create_task(rig.generate(n=20))
    await settle()
    scaling = asyncio.create_task(rig.coordinator.scale(1, None))
    await settle()
    assert (rig.states(), surplus.stopped) == (["serving", "draining"], False)
    assert {r.replica for r in await rig.generate(n=4)} == {"r-0"}
    surplus.unblocked.set()
    assert [r.replica for r in await generating].count("r-1") == 4
    assert [replica.name for replica in (await scaling).replicas] == ["r-0"]
    await rig.publish()
    await rig.publish()
    assert [list(step["replicas"]) for step in rig.steps()] == [["r-0", "r-1"], ["r-0"]]
    assert (surplus.stopped, rig.steps()[0]["retried"]) == (True, {})


async def test_replicas_out_of_service_go_first_and_names_are_not_reused(rig):
    rig.replicas[0].fail(crash)
    await rig.generate()
    await rig.coordinator.scale(1, None)
    assert [r.name for r in (await rig.coordinator.scale(2, None)).replicas] == ["r-1", "r-2"]


@pytest.mark.parametrize(
    ("replicas", "pool", "message"),
    [
        (0, "r", "fewer than recovery.min_replicas"),
        (-1, "r", "from 0 to 4,096"),
        (1.0, "r", "from 0 to 4,096"),
        (1, None, "name the pool"),
        (1, "othr", "Did you mean 'other'"),
    ],
)
async def test_what_cannot_be_done_changes_nothing(start, replicas, pool, message):
    rig = await start("pools.other.replicas=1", "recovery.min_replicas=2")
    with pytest.raises(ValueError, match=message):
        await rig.coordinator.scale(replicas, pool)
    assert rig.states() == ["serving"] * 3


async def test_scaling_down_in_a_publish_keeps_the_replica_that_is_loading(rig):
    rig.replicas[0].fail(crash)
    await rig.generate()
    publishing = asyncio.create_task(rig.publish())
    while rig.states() != ["starting", "reloading"]:
        await asyncio.sleep(0.1)
    await rig.coordinator.scale(1, None)
    assert (await publishing).replicas == ["r-1"]
