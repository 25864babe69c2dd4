import asyncio

import pytest

from fleet import ErrorKind, FleetError, Rollout
from fleet.control import coordinator
from fleet.engine.protocol import Findings, Violation
from fleet.errors import RequestRefused
from tests.support.scripted import MAX_MODEL_LEN, Rig, crash, hang, settle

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
    assert {(await rig.generate())[0].replica for _ in range(2)} == {"r-0", "r-1"}


async def seeds_of(rig, **sampling):
    await rig.generate([[1], [1]], n=2, **sampling)
    seeds = {request.seed for replica in rig.replicas for request in replica.requests}
    for replica in rig.replicas:
        replica.requests.clear()
    return seeds


async def test_every_sample_has_its_own_seed_unless_the_call_is_fixed(rig):
    assert len(await seeds_of(rig) | await seeds_of(rig)) == 8
    assert len(await seeds_of(rig, seed=5) | await seeds_of(rig, seed=5)) == 4


async def test_seeds_follow_the_runs_seed(tmp_path):
    rigs = [Rig(tmp_path / str(index), f"seed={seed}") for index, seed in enumerate([1, 1, 2])]
    for rig in rigs:
        await rig.coordinator.start()
    first, same, other = [await seeds_of(rig) for rig in rigs]
    assert first == same
    assert not first & other


async def test_a_request_can_name_its_pool(tmp_path):
    rig = Rig(tmp_path, "pools.other.replicas=1")
    await rig.coordinator.start()
    assert {r.replica for r in await rig.generate(n=4, pool="other")} == {"other-0"}
    with pytest.raises(ValueError, match="Did you mean 'other'"):
        await rig.generate(pool="othr")


@pytest.mark.parametrize(("fault", "error"), [(crash, "replica_lost"), (hang, "timeout")])
async def test_a_dead_or_frozen_replica_is_taken_out(rig, monkeypatch, fault, error):
    monkeypatch.setattr(coordinator, "GRACE_SECONDS", 0)
    rig.replicas[0].generate = fault
    rollouts = await rig.generate(n=20)
    assert {(r.replica, r.error) for r in rollouts} == {("r-0", error), ("r-1", None)}
    assert rig.states() == ["failed", "serving"]
    assert {r.replica for r in await rig.generate(n=4)} == {"r-1"}
    assert rig.replicas[0].stopped
    assert [event["replica"] for event in rig.events("replica_failed")] == ["r-0"]


async def test_queued_requests_are_answered_when_the_last_replica_is_lost(rig):
    for replica in rig.replicas:
        replica.generate = crash
    assert [r.error for r in await rig.generate(n=20)] == ["replica_lost"] * 20
    with pytest.raises(FleetError, match=r"no replica is in service.*planted crash"):
        await rig.generate()


async def test_tokens_labelled_with_another_version_are_an_error(rig):
    rig.replicas[1].version = 3
    assert [r.error for r in await rig.generate(n=2)] == [None, "wrong_version"]
    assert rig.states() == ["serving", "failed"]


async def test_a_cancelled_call_frees_its_slots(rig):
    for replica in rig.replicas:
        replica.generate = hang
    generating = asyncio.create_task(rig.generate(n=20))
    await settle()
    generating.cancel()
    assert (await rig.publish()).replicas == ["r-0", "r-1"]


@pytest.mark.parametrize(("fault", "reason"), [(crash, "planted crash"), (hang, "more than 0.1 s")])
async def test_a_replica_that_does_not_start_is_named_with_its_log(tmp_path, fault, reason):
    rig = Rig(tmp_path, "timeouts.start=0.1")
    rig.replicas[1].start = fault
    with pytest.raises(FleetError, match=rf"r-1: .*{reason}.*logs/r-1\.log"):
        await rig.coordinator.start()


async def test_a_failed_audit_stops_the_start_up(tmp_path):
    rig = Rig(tmp_path)
    rig.replicas[1].findings = Findings(
        violations=(Violation(0, "layers.1", "deferral", "is off"),)
    )
    with pytest.raises(FleetError, match=r"r-1: .*layers\.1: deferral is off"):
        await rig.coordinator.start()


async def test_score_refuses_a_sequence_that_is_too_long(rig):
    with pytest.raises(ValueError, match="sequence 1 is longer"):
        await rig.coordinator.score([[1, 2], [1] * (MAX_MODEL_LEN + 1)], None)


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
        await rig.coordinator.score([[1, 2]], None)
    assert rig.states() == ["serving", "serving"]


async def test_pools_of_different_profiles_are_never_mixed(tmp_path):
    rig = Rig(tmp_path, "pools.small.profile=nvfp4")
    await rig.coordinator.start()
    with pytest.raises(ValueError, match="pools differ in profile"):
        await rig.generate()
