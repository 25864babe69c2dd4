import asyncio
from collections import Counter
from contextlib import aclosing

import pytest

from fleet.control import router
from tests.support.scripted import settle

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


@pytest.fixture(autouse=True)
def _short_blocks(monkeypatch):
    monkeypatch.setattr(router, "BLOCK", 2)


async def test_a_prompts_samples_stay_on_one_replica(start):
    rig = await start("pools.r.replicas=3")
    rollouts = await rig.generate([[1], [2], [3]], n=4)
    assert len({(r.prompt_ids[0], r.replica) for r in rollouts}) == 3
    assert len({r.replica for r in rollouts}) == 3


async def test_they_spill_over_from_a_replica_that_is_overloaded(rig):
    assert Counter(r.replica for r in await rig.generate(n=4)) == {"r-0": 2, "r-1": 2}


async def test_a_conversation_returns_to_its_replica_whatever_it_shares_with_others(rig):
    system = [9, 9]
    homes = {}
    for turn in range(1, 4):
        for topic in (1, 2, 1, 1):
            (rollout,) = await rig.generate([system + [topic] * 3 * turn])
            assert homes.setdefault(topic, rollout.replica) == rollout.replica
    assert homes[1] != homes[2]


async def test_steady_traffic_for_any_pool_does_not_starve_a_request_for_one(start):
    async def flood():
        while True:
            await rig.generate(n=20)

    rig = await start("pools.other.replicas=1")
    floods = [asyncio.create_task(flood()) for _ in range(3)]
    await asyncio.sleep(5)
    assert (await asyncio.wait_for(rig.generate(pool="other"), 20))[0].error is None
    for task in floods:
        task.cancel()


async def test_a_stream_gives_each_rollout_as_it_finishes(rig):
    rig.replicas[0].token_seconds = 5
    stream = rig.stream([[1], [2]], n=2)
    batches = [[(place, r.replica) for place, r in finished] async for finished in stream]
    assert list(map(sorted, batches)) == [[(2, "r-1"), (3, "r-1")], [(0, "r-0"), (1, "r-0")]]


async def test_closing_a_stream_frees_its_requests(rig):
    rig.replicas[0].unblocked.clear()
    async with aclosing(rig.stream([[1], [2]])) as stream:
        await anext(stream)
    await asyncio.sleep(1)
    assert rig.replicas[0].in_flight == 0


async def test_a_step_records_how_long_it_generated(rig):
    await rig.generate(n=9)
    await settle()
    await rig.publish()
    assert rig.steps()[0]["seconds"]["generate"] == pytest.approx(2)


async def test_a_large_call_has_tasks_only_for_what_the_replicas_will_soon_take(rig):
    generating = asyncio.create_task(rig.generate([[token] for token in range(500)], n=2))
    await asyncio.sleep(10.1)
    assert [replica.in_flight for replica in rig.replicas] == [4, 4]
    assert len(asyncio.all_tasks()) < 50
    assert [r.prompt_ids for r in await generating] == [[i // 2] for i in range(1000)]


async def test_large_calls_are_served_in_the_order_they_came(rig):
    await asyncio.gather(*(rig.generate([[call, i] for i in range(32)]) for call in (1, 2)))
    for replica in rig.replicas:
        calls = [request.begun.prompt_ids[0] for request in replica.requests]
        assert calls == sorted(calls)


async def test_calls_that_queue_share_one_wait_until_their_numbers_are_written(rig, monkeypatch):
    async def on_a_slow_disk(_):
        counted = rig.run.calls
        await asyncio.sleep(1)
        assert not any(replica.requests for replica in rig.replicas) or written
        written.append(counted)

    written = []
    monkeypatch.setattr(asyncio, "to_thread", on_a_slow_disk)
    for _ in range(2):
        await asyncio.gather(*(rig.generate() for _ in range(20)))
    assert written == [1, 20, 21, 40]  # the first of each burst finds no queue


async def test_a_call_that_is_cancelled_while_it_queues_frees_what_it_began(rig):
    call = asyncio.create_task(rig.generate([[token] for token in range(126)]))
    await asyncio.sleep(0.1)
    call.cancel()
    await settle()
    assert [len(replica.requests) for replica in rig.replicas] == [4, 4]
