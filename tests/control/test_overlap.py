"""Requests that are in flight when a publish comes."""

import asyncio
from itertools import groupby

import pytest

from fleet import PublishRejected
from tests.support.scripted import POISON, hang

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


def slow(_, replica):
    replica.tokens = 100


def stretches(rollout):
    return [
        pair for pair, _ in groupby(zip(rollout.weight_versions, rollout.token_ids, strict=True))
    ]


@pytest.mark.parametrize(
    ("bound", "expected"),
    [(0, [(0, 0)]), (1, [(0, 0), (1, 7)]), (5, [(0, 0), (1, 7), (2, 8), (3, 9)])],
)
async def test_a_request_spans_as_many_reloads_as_the_bound_allows(start, bound, expected):
    rig = await start(f"max_staleness={bound}", prepare=slow)
    generating = asyncio.create_task(rig.generate())
    for weights in (7, 8, 9):
        await asyncio.sleep(2)
        await rig.publish(weights)
    (rollout,) = await generating
    assert (stretches(rollout), len(rollout.token_ids)) == (expected, 100)
    assert (rollout.error, rollout.finish_reason) == (None, "length")
    seeds = [request.seed for replica in rig.replicas for request in replica.requests]
    assert len(set(seeds)) == len(expected)


async def test_no_token_comes_from_a_version_that_was_rejected(start):
    rig = await start("max_staleness=1", prepare=slow)
    generating = asyncio.create_task(rig.generate(n=4))
    await asyncio.sleep(2)
    with pytest.raises(PublishRejected):
        await rig.publish(POISON)
    assert [(stretches(r), len(r.token_ids)) for r in await generating] == [([(0, 0)], 100)] * 4
    assert rig.events("rolled_back")[0]["replicas"] == ["r-0", "r-1"]


async def test_a_request_that_waited_past_the_bound_starts_over(start):
    rig = await start("max_staleness=1", "pools.other.replicas=1", prepare=slow)
    generating = asyncio.create_task(rig.generate(pool="other"))
    await asyncio.sleep(2)
    replica = rig.hardware.replicas["other-0"]
    interrupt = replica.interrupt

    async def interrupt_and_die(oldest):
        await interrupt(oldest)
        await asyncio.sleep(1)
        raise RuntimeError

    replica.interrupt = interrupt_and_die
    for weights in (7, 8):
        await rig.publish(weights)
    assert stretches((await generating)[0]) == [(2, 8)]
    await rig.publish()
    assert rig.steps()[-1]["retried"] == {"too_stale": 1}


async def test_a_replica_that_freezes_while_it_drains_is_found_by_its_pulse(start):
    rig = await start("timeouts.heartbeat=5", prepare=slow)
    generating = asyncio.create_task(rig.generate(n=2))
    publishing = asyncio.create_task(rig.publish())
    await asyncio.sleep(10)
    rig.replicas[0].unblocked.clear()
    rig.replicas[0].ping = hang
    await asyncio.wait_for(publishing, 100)
    assert [r.error for r in await generating] == [None, None]


@pytest.mark.parametrize(("rolling", "fewest"), [(False, 0), (True, 2)])
async def test_a_rolling_reload_keeps_half_of_the_pool_serving(start, rolling, fewest):
    rig = await start("pools.r.replicas=4", f"weights.rolling={rolling}")
    publishing, serving = asyncio.create_task(rig.publish(9)), []
    while not publishing.done():
        serving.append(rig.states().count("serving"))
        await asyncio.sleep(0.01)
    assert (min(serving), len(publishing.result().replicas)) == (fewest, 4)
    assert [replica.loads for replica in rig.replicas] == [[9]] * 4


async def test_the_second_half_of_a_rolling_reload_is_held_to_the_first(start):
    rig = await start("weights.rolling=true")
    rig.replicas[1].skips = 1
    assert (await rig.publish(9, trainer=9)).replicas == ["r-0"]
    assert rig.failed_checks() == [("r-1", "canary")]
