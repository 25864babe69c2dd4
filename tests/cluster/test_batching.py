import asyncio

import pytest

from fleet import FleetError
from fleet.cluster.batching import Callee, Caller

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


def connected(work, batches):
    async def submit(batch):
        batches.append(batch)
        callee.submit(await asyncio.sleep(0.01, batch))

    callee = Callee(work)
    return Caller(submit, callee.collect)


async def test_requests_travel_together_and_each_gets_its_own_outcome():
    async def invert(number, _):
        return 1 / number

    call = connected(invert, batches := [])
    failure, *results = await asyncio.gather(*map(call, range(300)), return_exceptions=True)
    assert (results, len(batches)) == ([1 / number for number in range(1, 300)], 1)
    assert isinstance(failure, FleetError) and "ZeroDivisionError" in str(failure)


async def test_outcomes_that_come_in_successive_turns_travel_together():
    async def after(turns, _):
        for _ in range(turns):
            await asyncio.sleep(0)

    (callee := Callee(after)).submit({turns: turns for turns in range(20)})
    assert len(await callee.collect()) == 20


async def test_a_batch_ends_with_the_result_that_fills_it():
    async def report_and_return(share, report):
        report(share)
        return share

    (callee := Callee(report_and_return, share=float)).submit(dict.fromkeys(range(3), 0.3))
    assert [len(await callee.collect()) for _ in range(2)] == [4, 2]


async def test_a_cancelled_request_is_cancelled_where_it_runs():
    async def wait(*_):
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    ended = asyncio.Event()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(connected(wait, [])(1), 0.1)
    await ended.wait()


async def test_a_lost_actor_fails_every_request():
    async def lost():
        raise ConnectionError

    call = Caller(lambda _: asyncio.sleep(0), lost)
    outcomes = await asyncio.gather(*map(call, range(3)), return_exceptions=True)
    assert [*map(type, outcomes)] == [ConnectionError] * 3
