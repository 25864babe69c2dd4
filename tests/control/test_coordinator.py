import asyncio

import pytest

from fleet import ErrorKind, FleetError, Rollout
from fleet.engine.protocol import Findings, Violation
from fleet.errors import RequestRefused
from tests.support.scripted import MAX_MODEL_LEN, POISON, crash, hang, settle

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]


async def test_a_bad_prompt_fails_alone_and_is_counted(rig):
    unreadable = Rollout(prompt_ids=[], error=ErrorKind.INVALID_PROMPT)
    rollouts = await rig.generate([[1], [2] * MAX_MODEL_LEN, unreadable, [3]], n=2)
    errors = [None, "prompt_too_long", "invalid_prompt", None]
    assert [r.error for r in rollouts] == [error for error in errors for _ in range(2)]
    assert [r.prompt_ids for r in rollouts[-2:]] == [[3], [3]]
    await rig.publish()
    assert rig.steps()[0]["errors"] == {"prompt_too_long": 2, "invalid_prompt": 2}


async def test_a_slow_replica_is_given_only_what_it_can_hold(rig):
    slow, quick = rig.replicas
    slow.unblocked.clear()
    generating = asyncio.create_task(rig.generate(n=40))
    await settle()
    assert (len(slow.requests), len(quick.requests), quick.most_in_flight) == (4, 36, 4)
    slow.unblocked.set()
    assert len(await generating) == 40


async def test_light_traffic_reaches_every_replica(rig):
    assert {(await rig.generate([[i]]))[0].replica for i in range(2)} == {"r-0", "r-1"}


async def seeds_of(rig, **sampling):
    await rig.generate([[1], [1]], n=2, **sampling)
    seeds = {request.seed for replica in rig.replicas for request in replica.requests}
    for replica in rig.replicas:
        replica.requests.clear()
    return seeds


async def test_every_sample_has_its_own_seed_unless_the_call_is_fixed(rig):
    assert len(await seeds_of(rig) | await seeds_of(rig)) == 8
    assert len(await seeds_of(rig, seed=5) | await seeds_of(rig, seed=5)) == 4


async def test_seeds_follow_the_runs_seed(start):
    rigs = [await start(f"seed={seed}", folder=str(i)) for i, seed in enumerate([1, 1, 2])]
    first, same, other = [await seeds_of(rig) for rig in rigs]
    assert first == same
    assert not first & other


async def test_a_request_can_name_its_pool(start):
    rig = await start("pools.other.replicas=1")
    assert {r.replica for r in await rig.generate(n=4, pool="other")} == {"other-0"}
    with pytest.raises(ValueError, match="Did you mean 'other'"):
        await rig.generate(pool="othr")


async def test_a_cancelled_call_frees_its_slots(rig):
    for replica in rig.replicas:
        replica.generate = hang
    generating = asyncio.create_task(rig.generate(n=20))
    await settle()
    generating.cancel()
    assert (await rig.publish()).replicas == ["r-0", "r-1"]


@pytest.mark.parametrize(("fault", "reason"), [(crash, "planted crash"), (hang, "more than 60 s")])
async def test_a_replica_that_does_not_start_is_named_with_its_log(start, fault, reason):
    def prepare(name, replica):
        if name == "r-1":
            replica.start = fault

    with pytest.raises(FleetError, match=rf"r-1: .*{reason}.*logs/r-1\.log"):
        await start("timeouts.start=60", prepare=prepare)


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("findings", Findings(violations=(Violation(0, "l", "deferral", "is off"),)), "is off"),
        ("weights", POISON, "not finite"),
    ],
)
async def test_a_failed_check_stops_the_start_up(start, attribute, value, reason):
    with pytest.raises(FleetError, match=f"r-0: version 0 failed.*{reason}"):
        await start(prepare=lambda _, replica: setattr(replica, attribute, value))


async def test_score_refuses_a_sequence_that_is_too_long(rig):
    with pytest.raises(ValueError, match="sequence 1 is longer"):
        await rig.score([[1, 2], [1] * (MAX_MODEL_LEN + 1)])


async def test_closing_records_the_open_step_and_stops_every_replica(rig):
    await rig.generate(n=3)
    await rig.coordinator.close()
    assert [step["rollouts"] for step in rig.steps()] == [3]
    assert all(replica.stopped for replica in rig.replicas)


async def test_a_sequence_that_an_engine_refuses_does_not_cost_the_replica(rig):
    async def refuse(_):
        raise RequestRefused("no")

    rig.replicas[0].score = refuse
    with pytest.raises(FleetError, match="no"):
        await rig.score([[1, 2]])
    assert rig.states() == ["serving", "serving"]


async def test_pools_of_different_profiles_are_never_mixed(start):
    rig = await start("pools.small.profile=nvfp4")
    with pytest.raises(ValueError, match="pools differ in profile"):
        await rig.generate()
