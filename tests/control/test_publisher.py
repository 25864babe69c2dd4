import asyncio

import pytest

from fleet import FleetError, PublishRejected
from fleet.engine.protocol import Findings, Violation
from tests.support.scripted import BUCKET, MANIFEST, Rig, crash, hang, settle

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


async def test_a_publish_ends_the_step_and_moves_every_replica(rig):
    await rig.generate(n=3)
    report = await rig.publish()
    assert (report.version, report.step, report.replicas) == (1, 1, ["r-0", "r-1"])
    assert [(s["step"], s["weight_version"], s["rollouts"]) for s in rig.steps()] == [(1, 0, 3)]
    assert [r.weight_versions for r in await rig.generate(n=2)] == [[1, 1], [1, 1]]


async def test_a_reload_waits_for_requests_in_flight_and_holds_back_the_rest(rig):
    for replica in rig.replicas:
        replica.unblocked.clear()
    generating = asyncio.create_task(rig.generate(n=10))
    await settle()
    publishing = asyncio.create_task(rig.publish())
    await settle()
    assert not publishing.done()
    for replica in rig.replicas:
        replica.unblocked.set()
    assert [r.weight_versions[0] for r in await generating] == [0] * 8 + [1] * 2
    await rig.coordinator.close()
    assert [(s["weight_version"], s["rollouts"]) for s in rig.steps()] == [(0, 8), (1, 2)]


@pytest.mark.parametrize("fault", [crash, hang])
async def test_a_replica_whose_reload_fails_never_serves_again(rig, fault):
    rig.replicas[0].reload = fault
    assert (await rig.publish()).replicas == ["r-1"]
    assert {r.replica for r in await rig.generate(n=4)} == {"r-1"}
    assert "loading version 1" in rig.coordinator.status().replicas[0].reason


async def test_a_reload_that_fails_everywhere_commits_nothing(rig):
    for replica in rig.replicas:
        replica.reload = crash
    with pytest.raises(FleetError, match=r"no replica is left.*planted crash"):
        await rig.publish()
    assert (rig.coordinator.status().version, rig.steps()) == (0, [])


@pytest.mark.parametrize("fault", [crash, hang])
async def test_a_replica_whose_node_missed_the_weights_is_taken_out(rig, fault):
    rig.stores[1].write = fault
    assert (await rig.publish()).replicas == ["r-0"]
    assert "weight store" in rig.coordinator.status().replicas[1].reason


async def test_a_publish_that_no_node_took_leaves_the_fleet_serving(rig):
    for store in rig.stores:
        store.write = crash
    with pytest.raises(PublishRejected, match="no node took the weights"):
        await rig.publish()
    assert (rig.states(), rig.steps()) == (["serving", "serving"], [])


async def test_a_newer_publish_replaces_one_that_was_left_unfinished(rig):
    abandoned = await rig.publisher.begin(MANIFEST)
    newer = await rig.publisher.begin(MANIFEST)
    with pytest.raises(PublishRejected, match="a newer publish"):
        await rig.publisher.write(abandoned, BUCKET)
    await rig.publisher.reject(abandoned, "superseded")
    await rig.publisher.write(newer, BUCKET)
    assert (await rig.publisher.commit(newer)).version == 1


async def test_a_reload_that_finishes_after_close_commits_nothing(rig):
    finish = asyncio.Event()

    async def slow_reload(*_):
        await finish.wait()
        return Findings()

    rig.replicas[0].reload = slow_reload
    publishing = asyncio.create_task(rig.publish())
    await settle()
    await rig.coordinator.close()
    finish.set()
    with pytest.raises(FleetError, match="the fleet is closed"):
        await publishing
    assert rig.coordinator.status().version == 0


STALE = Findings(violations=(Violation(3, "layers.1.experts", "moe_kernel", "was rebuilt"),))


async def test_a_failed_audit_is_named_and_takes_the_replica_out(rig):
    rig.replicas[1].findings = STALE
    assert (await rig.publish()).replicas == ["r-0"]
    (event,) = rig.events("replica_failed")
    assert event["replica"] == "r-1"
    assert "rank 3, layers.1.experts: moe_kernel was rebuilt" in event["reason"]


async def test_guards_that_only_record_leave_the_replica_serving(tmp_path):
    rig = Rig(tmp_path, "guards=record")
    await rig.coordinator.start()
    rig.replicas[1].findings = STALE
    assert (await rig.publish()).replicas == ["r-0", "r-1"]
    assert [event["violation_count"] for event in rig.events("audited")] == [1]
