import asyncio

import pytest

from fleet import FleetError, PublishRejected
from fleet.sync.transports import TransportError
from tests.support.scripted import POISON, bucket_of, crash, hang, settle

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


def flip_a_bit(store):
    async def receive(publish_id, ref):
        del store.receive
        await store.write(publish_id, bucket_of(ref.fetch(None).data[0] ^ 4))

    store.receive = receive


@pytest.mark.parametrize("fault", [crash, hang, flip_a_bit])
async def test_a_node_that_missed_the_weights_copies_them_from_another(rig, fault):
    store = rig.hardware.stores["r-1"]
    if fault is flip_a_bit:
        flip_a_bit(store)
    else:
        store.receive = fault
    assert (await rig.publish(9)).replicas == ["r-0", "r-1"]
    assert rig.replicas[1].loads == [9]
    assert {event["node"] for event in rig.events("store_failed")} == {"r-1"}


async def test_a_bit_flipped_on_every_node_touches_no_replica(rig):
    for store in rig.hardware.stores.values():
        flip_a_bit(store)
    with pytest.raises(PublishRejected, match="the bytes of w differ from those that were sent"):
        await rig.publish(9)
    assert [replica.loads for replica in rig.replicas] == [[], []]


async def test_dead_stores_are_replaced_at_the_next_publish(rig):
    for store in rig.hardware.stores.values():
        store.kill()
    assert (await rig.publish()).replicas == ["r-0", "r-1"]


async def test_a_replica_whose_version_no_store_holds_waits_for_the_next(start):
    rig = await start("pools.r.replicas=1")
    await rig.publish()
    rig.hardware.stores["r-0"].kill()
    rig.replicas[0].fail(crash)
    assert [r.error for r in await rig.generate()] == ["replica_lost"]
    with pytest.raises(FleetError, match="cannot get version 1, so it awaits a publish"):
        await rig.generate()
    assert (await rig.publish()).replicas == ["r-0"]


async def test_a_node_that_stays_full_serves_nothing_stale(rig):
    async def full(*_):
        raise FleetError("cannot write")

    rig.hardware.stores["r-1"].receive = rig.hardware.stores["r-1"].write = full
    assert (await rig.publish()).replicas == ["r-0"]
    await settle()
    assert {r.replica for r in await rig.generate(n=8)} == {"r-0"}
    del rig.hardware.stores["r-1"].write, rig.hardware.stores["r-1"].receive
    assert (await rig.publish()).replicas == ["r-0", "r-1"]


async def test_a_store_keeps_only_the_version_in_service(rig):
    for _ in range(3):
        await rig.publish()
    assert [store.store._log for store in rig.hardware.stores.values()] == [None, None]


async def test_deltas_are_offered_only_while_every_store_holds_the_base(start):
    rig, without = await start(), await start("weights.deltas=false", folder="without")
    offered = []
    for step in range(4):
        if step == 2:
            rig.hardware.stores["r-1"].kill()
        await asyncio.gather(rig.publish(), without.publish())
        offered.append((bool(rig.staging.base_paths), bool(without.staging.base_paths)))
    assert offered == [(False, False), (True, False), (False, False), (True, False)]


async def test_a_store_that_its_transport_let_down_can_take_the_bucket_again(rig):
    async def failures(*_):
        del rig.hardware.stores["r-1"].receive
        raise TransportError("planted")

    rig.hardware.stores["r-1"].receive = failures
    with pytest.raises(TransportError):
        await rig.write(publish_id := await rig.begin(), 9)
    await rig.write(publish_id, 9)
    assert (await rig.commit(publish_id, 9)).replicas == ["r-0", "r-1"]
    assert rig.events("store_failed") == []


async def test_a_store_that_failed_is_sent_no_more_of_that_publish(rig):
    rig.hardware.stores["r-1"].receive = crash
    publish_id = await rig.begin()
    for _ in range(3):
        await rig.write(publish_id, 9)
    assert len(rig.events("store_failed")) == 1


async def test_a_missing_store_dir_stops_the_start_before_any_engine(start, tmp_path):
    with pytest.raises(FleetError, match=r"weights\.store_dir .*No such file"):
        await start(f"weights.store_dir={tmp_path / 'missing'}", prepare=pytest.fail)


async def test_a_version_that_no_store_holds_is_not_staked_on_a_publish(rig):
    await rig.publish(9)
    for store in rig.hardware.stores.values():
        store.kill()
    with pytest.raises(PublishRejected):
        await rig.publish(POISON)
    assert {(r.replica, r.token_ids[0]) for r in await rig.generate(n=2)} == {("r-1", 9)}
