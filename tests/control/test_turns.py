"""Colocation, on scripted replicas whose weights turn to NaN when they sleep."""

import asyncio

import pytest

from fleet import FleetError, PublishRejected
from fleet.engine.protocol import Findings
from tests.support.scripted import POISON, crash, hang, settle

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rig(start):
    rig = await start("colocate=true")
    rig.turns = rig.coordinator.turns
    return rig


async def tokens(rig):
    return {(r.error, *r.token_ids) for r in await rig.generate(n=4)}


async def test_a_publish_ends_the_turn_and_wakes_them_with_one_load(rig):
    await rig.turns.begin("trainer")
    assert rig.states() == ["asleep"] * 2 and all(r.asleep for r in rig.replicas)
    assert [replica.version for replica in rig.coordinator.status().replicas] == [None] * 2
    assert (await rig.publish(5, trainer=5)).replicas == ["r-0", "r-1"]
    assert await tokens(rig) == {(None, 5, 5)}
    assert [replica.loads for replica in rig.replicas] == [[5], [5]]


@pytest.mark.parametrize("weights", [0, 5])
async def test_after_the_turn_they_sleep_on_until_a_call_needs_the_same_version(rig, weights):
    if weights:
        await rig.publish(weights, trainer=weights)
    await rig.turns.begin("trainer")
    rig.turns.end("trainer")
    await settle()
    assert rig.states() == ["asleep"] * 2
    verified = len(rig.events("verified"))
    assert await tokens(rig) == {(None, weights, weights)}
    assert len(rig.events("verified")) == verified + 1


async def test_calls_in_progress_finish_first_and_new_ones_are_refused(rig):
    begun = asyncio.create_task(rig.generate(n=40))
    await asyncio.sleep(0.1)
    await rig.turns.begin("trainer")
    assert [rollout.error for rollout in begun.result()] == [None] * 40
    for call in rig.generate(), rig.score([[1, 2]]), rig.coordinator.scale(3, None):
        with pytest.raises(FleetError, match="sleep until the trainer's turn ends"):
            await call


async def test_the_turn_lasts_until_every_rank_has_left_it(rig):
    await asyncio.gather(rig.turns.begin("rank 0"), rig.turns.begin("rank 1"))
    rig.turns.end("rank 0")
    with pytest.raises(FleetError, match="turn"):
        await rig.generate()
    rig.turns.end("rank 1")
    assert await tokens(rig) == {(None, 0, 0)}
    assert len(rig.events("slept")) == 1


async def test_after_rejected_weights_they_serve_the_last_version(rig):
    await rig.publish(5, trainer=5)
    await rig.turns.begin("trainer")
    with pytest.raises(PublishRejected):
        await rig.publish(POISON)
    assert await tokens(rig) == {(None, 5, 5)}


async def test_a_replica_that_dies_in_the_turn_is_restarted_only_after_it(rig):
    await rig.turns.begin("rank 0")
    (dead := rig.replicas[0]).fail(crash)
    await settle()
    await rig.turns.begin("rank 1")
    assert rig.replicas[0] is dead and rig.states() == ["starting", "asleep"]
    assert (await rig.publish(5, trainer=5)).replicas == ["r-1"]
    await settle()
    assert rig.states() == ["serving"] * 2


@pytest.mark.parametrize("how", [crash, hang])
async def test_the_turn_does_not_begin_while_a_replica_that_cannot_sleep_lives(rig, how):
    (stuck := rig.replicas[0]).sleep = how
    await rig.turns.begin("trainer")
    assert stuck.stopped and all(replica.asleep for replica in rig.replicas)


async def test_a_wake_that_lost_a_constant_costs_the_engine(rig):
    await rig.turns.begin("trainer")
    rig.replicas[0].findings = Findings(faults={"wake": "a buffer is not what it was"})
    assert (await rig.publish(5, trainer=5)).replicas == ["r-1"]
    assert (rig.failed_checks(), rig.restarts()) == ([("r-0", "wake")], [1, 0])


async def test_a_turn_waits_for_a_publish_that_is_waking_them(rig):
    await rig.turns.begin("first")
    await rig.write(publish_id := await rig.begin(), 5)
    committing = asyncio.create_task(rig.commit(publish_id, 5))
    await asyncio.sleep(0.01)
    await rig.turns.begin("second")
    await committing
    assert rig.states() == ["asleep"] * 2


@pytest.mark.parametrize("busy", [1, 400])
async def test_the_turn_of_a_trainer_that_died_in_it_or_before_it_lapses(rig, busy):
    begun = asyncio.create_task(rig.generate(n=busy))
    await asyncio.sleep(0.1)
    beginning = asyncio.create_task(rig.turns.begin("trainer"))
    for _ in range(3):
        rig.turns.renew("trainer")
        await asyncio.sleep(10)
    with pytest.raises(FleetError, match="turn"):
        await rig.generate()
    assert beginning.done() == (busy == 1)
    await settle()
    await begun
    assert (await beginning, len(rig.events("turn_lapsed"))) == (busy == 1, 1)
    assert await tokens(rig) == {(None, 0, 0)}


async def test_the_turn_waits_until_a_replica_that_failed_for_good_is_stopped(start):
    rig = await start("colocate=true", "recovery.max_restarts=0")
    release, rig.replicas[0].sleep = rig.hardware.release, crash

    async def slowly(name, gently):
        await asyncio.sleep(5)
        await release(name, gently=gently)

    rig.hardware.release = slowly
    await rig.coordinator.turns.begin("trainer")
    assert rig.states() == ["failed", "asleep"] and rig.replicas[0].stopped
