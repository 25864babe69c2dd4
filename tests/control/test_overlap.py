"""Requests that are in flight when a publish comes."""

import asyncio
from functools import partial
from itertools import groupby
from statistics import median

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


async def test_a_publish_waits_for_a_replica_that_it_does_not_reload(start):
    rig = await start()
    rig.replicas[1].tokens = 100
    generating = asyncio.create_task(rig.generate(n=2))
    await asyncio.sleep(2)
    scaling = asyncio.create_task(rig.coordinator.scale(1, None))
    await rig.publish()
    assert rig.steps()[0]["rollouts"] == 2
    await asyncio.gather(generating, scaling)


async def test_a_replica_that_freezes_while_it_drains_is_found_by_its_pulse(start):
    rig = await start("timeouts.heartbeat=5", prepare=slow)
    generating = asyncio.create_task(rig.generate(n=2))
    publishing = asyncio.create_task(rig.publish())
    await asyncio.sleep(10)
    rig.replicas[0].unblocked.clear()
    rig.replicas[0].ping = hang
    await asyncio.wait_for(publishing, 100)
    assert [r.error for r in await generating] == [None, None]


ROLLING = ("weights.rolling=true", "max_staleness=1")


@pytest.mark.parametrize(
    "settings", [ROLLING[1:], ROLLING, (*ROLLING, "weights.verify_first=true")]
)
async def test_a_rolling_reload_keeps_half_of_the_pool_generating(start, settings):
    async def slow_reload(reload, *arguments):
        await asyncio.sleep(10)
        return await reload(*arguments)

    rig = await start("pools.r.replicas=4", *settings, prepare=slow)
    for replica in rig.replicas:
        replica.reload = partial(slow_reload, replica.reload)
    generating = asyncio.create_task(rig.generate(n=16))
    publishing, busy = asyncio.create_task(rig.publish(9, trainer=9)), []
    while not publishing.done():
        await asyncio.sleep(1)
        busy.append(sum(replica.in_flight > 0 for replica in rig.replicas))
    assert median(busy) == (0 if settings == ROLLING[1:] else 2)
    assert len(publishing.result().replicas) == 4
    assert [replica.loads for replica in rig.replicas] == [[9]] * 4
    assert {rollout.error for rollout in await generating} == {None}


@pytest.mark.parametrize("faulty", [0, 1])
async def test_either_half_of_a_rolling_reload_may_be_the_faulty_one(start, faulty):
    rig = await start(*ROLLING)
    rig.replicas[faulty].skips = 1
    assert f"r-{1 - faulty}" in (await rig.publish(9, trainer=9)).replicas
    assert rig.failed_checks() == [(f"r-{faulty}", "canary")]


async def test_without_a_trainer_a_rolling_reload_commits_on_no_lone_replicas_word(start):
    rig = await start(*ROLLING)
    rig.replicas[0].skips = 9
    assert (await rig.publish(9)).replicas[-1] == "r-1"
    assert "no side has a majority" in rig.events("check_failed")[0]["detail"]
