import asyncio

import pytest

from fleet import FleetError, PublishRejected
from fleet.control.publish import Publisher
from fleet.engine.canary import Sample
from fleet.engine.protocol import Findings, Violation
from tests.support.scripted import (
    LETHAL,
    POISON,
    crash,
    hang,
    settle,
)

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(20)]

STALE = Findings(violations=(Violation(3, "layers.1.experts", "moe_kernel", "was rebuilt"),))


async def served(rig, n=6):
    return {(r.replica, r.weight_versions[0], r.token_ids[0]) for r in await rig.generate(n=n)}


async def test_a_publish_ends_the_step_and_moves_every_replica(rig):
    await rig.generate(n=3)
    report = await rig.publish(9)
    assert (report.version, report.step, report.replicas) == (1, 1, ["r-0", "r-1"])
    assert [(s["step"], s["weight_version"], s["rollouts"]) for s in rig.steps()] == [(1, 0, 3)]
    assert await served(rig) == {("r-0", 1, 9), ("r-1", 1, 9)}


async def test_a_reload_waits_for_requests_in_flight_and_holds_back_the_rest(rig):
    for replica in rig.replicas:
        replica.unblocked.clear()
    generating = asyncio.create_task(rig.generate(n=10))
    publishing = asyncio.create_task(rig.publish())
    await settle()
    assert not rig.replicas[0].loads
    for replica in rig.replicas:
        replica.unblocked.set()
    assert [r.weight_versions[0] for r in await generating] == [0] * 8 + [1] * 2
    await publishing
    await rig.close()
    assert [(s["weight_version"], s["rollouts"]) for s in rig.steps()] == [(0, 8), (1, 2)]


@pytest.mark.parametrize("fault", [crash, hang])
async def test_a_replica_whose_reload_fails_is_replaced_on_the_new_version(rig, fault):
    (broken := rig.replicas[0]).reload = fault
    assert (await rig.publish(9)).replicas == ["r-1"]
    assert await served(rig) == {("r-1", 1, 9)}
    assert "loading version 1" in rig.coordinator.status().replicas[0].reason
    await settle()
    assert await served(rig) == {("r-0", 1, 9), ("r-1", 1, 9)}
    assert (broken.stopped, rig.restarts()) == (True, [1, 0])


@pytest.mark.parametrize("good_publishes", [0, 1])
async def test_bad_weights_are_rolled_back_without_a_restart(rig, good_publishes):
    for _ in range(good_publishes):
        await rig.publish(1)
    with pytest.raises(PublishRejected, match=r"r-0: .* canary: its output is not finite"):
        await rig.publish(POISON)
    assert (rig.states(), rig.restarts()) == (["serving"] * 2, [0, 0])
    assert await served(rig) == {(name, good_publishes, good_publishes) for name in ("r-0", "r-1")}
    assert (await rig.publish()).step == good_publishes + 1


async def test_weights_that_crash_every_replica_leave_the_last_good_version(rig):
    await rig.publish(9)
    with pytest.raises(PublishRejected, match="planted crash"):
        await rig.publish(LETHAL)
    assert {served[1:] for served in await served(rig)} == {(1, 9)}
    assert rig.restarts() == [1, 1]


async def test_weights_that_crash_engines_cost_only_the_first_when_it_goes_first(start):
    rig = await start("weights.verify_first=true")
    with pytest.raises(PublishRejected, match="planted crash"):
        await rig.publish(LETHAL)
    assert rig.restarts() == [2, 0]


@pytest.mark.parametrize("setting", ["pools.r.replicas=1", "weights.verify_first=true"])
async def test_one_crash_does_not_reject_good_weights(start, setting):
    rig = await start(setting)
    rig.replicas[0].reload = crash
    assert "r-0" in (await rig.publish()).replicas


async def test_a_pool_that_missed_the_publish_is_held_to_another(start):
    rig = await start("pools.other.replicas=1")
    await rig.coordinator.scale(0, "other")
    await rig.publish(9, trainer=9)
    rig.hardware.prepare = lambda _, replica: setattr(replica, "skips", 1)
    await rig.coordinator.scale(1, "other")
    assert (rig.failed_checks(), rig.replicas[-1].weights) == ([("other-1", "canary")], 9)


async def test_a_lone_replicas_word_does_not_outweigh_a_later_one(rig):
    async def like_a_small_step(*arguments):  # which calls for no proof
        del lone.reload
        findings = await lone.reload(*arguments)
        lone.weights = 0.1
        return findings

    lone = rig.replicas[0]
    lone.reload, rig.replicas[1].reload = like_a_small_step, crash
    assert (await rig.publish(9)).replicas == ["r-0"]
    await settle()
    assert await served(rig) == {("r-0", 1, 9), ("r-1", 1, 9)}


@pytest.mark.parametrize(("replicas", "touched"), [(2, 1), (5, 2)])
async def test_verifying_first_spares_the_rest(start, replicas, touched):
    rig = await start("weights.verify_first=true", f"pools.r.replicas={replicas}")
    with pytest.raises(PublishRejected):
        await rig.publish(POISON)
    assert sum(POISON in replica.loads for replica in rig.replicas) == touched
    assert len((await rig.publish()).replicas) == replicas


async def test_a_faulty_first_replica_does_not_reject_good_weights(start):
    rig = await start("weights.verify_first=true", "pools.r.replicas=3")
    rig.replicas[0].reload = crash
    assert (await rig.publish()).replicas == ["r-1", "r-2"]


async def test_weights_that_one_pool_cannot_serve_are_rejected_for_all(start):
    rig = await start("pools.other.replicas=1")
    rig.hardware.replicas["other-0"].skips = 1
    with pytest.raises(PublishRejected, match="other-0"):
        await rig.publish(9, trainer=9)
    assert [replica.weights for replica in rig.replicas] == [0, 0, 0]


@pytest.mark.parametrize(("replicas", "trainer"), [(3, None), (2, 9)])
async def test_a_replica_that_skipped_the_load_fails_the_canary(start, replicas, trainer):
    rig = await start(f"pools.r.replicas={replicas}")
    rig.replicas[0].skips = 1
    assert "r-0" not in (await rig.publish(9, trainer=trainer)).replicas
    assert rig.failed_checks() == [("r-0", "canary")]
    await settle()
    assert ("r-0", 1, 9) in await served(rig)
    assert not any(rig.restarts())


async def test_only_the_trainer_sees_a_load_that_every_replica_skipped(rig):
    for replica in rig.replicas:
        replica.skips = 1
    with pytest.raises(PublishRejected, match=r"9 from the trainer's, and 0\.\d+ is allowed"):
        await rig.publish(9, trainer=9)


async def test_two_replicas_that_disagree_are_both_loaded_again(rig):
    rig.replicas[0].skips = 1
    assert (await rig.publish(9)).replicas == ["r-0", "r-1"]
    assert [replica.loads for replica in rig.replicas] == [[9, 0, 9, 0, 9], [9, 0, 9]]


async def test_slack_widens_the_canary(start):
    rig = await start("pools.r.canary_slack=10")
    assert (await rig.publish(9, trainer=8)).version == 1
    assert rig.events("verified")[-1]["replicas"]["r-0"]["trainer_gap"] == 1


async def test_weights_that_amplify_the_trainers_own_rounding_widen_the_canary(rig):
    with pytest.raises(PublishRejected, match="1 from the trainer's"):
        await rig.publish(9, trainer=8, noise=0.3)
    assert (await rig.publish(9, trainer=8, noise=0.5)).version == 1
    assert rig.events("verified")[-1]["replicas"]["r-0"]["trainer_noise"] == 0.5
    with pytest.raises(PublishRejected, match="4 is allowed"):
        await rig.publish(9, trainer=4, noise=10)


@pytest.mark.parametrize(
    ("token", "asked"), [(7, [["serving"] * 2]), (8, [["serving"] * 2, ["reloading"] * 2])]
)
async def test_the_trainer_holds_up_a_reload_only_if_the_canary_changed(rig, token, asked):
    async def probe():
        return [Sample([1], [7, token], [{token: -10.0, 7: -10.0}] * 2, [1, 1])]

    def answer(*arguments):
        states.append(rig.states())
        Publisher.scored(rig.publisher, *arguments)

    states, rig.publisher.scored = [], answer
    for replica in rig.replicas:
        replica.probe = probe
    await rig.publish(9, trainer=9)
    assert states == asked


async def test_a_trainer_that_never_answers_costs_only_its_publish(rig):
    publish_id = await rig.begin(has_reference=True)
    await rig.write(publish_id, 9)
    with pytest.raises(PublishRejected, match="did not score the canary"):
        await rig.commit(publish_id, 9)
    assert await served(rig) == {("r-0", 0, 0), ("r-1", 0, 0)}


@pytest.mark.parametrize("check", ["digests", "ledger"])
async def test_a_fault_in_a_worker_is_mended_by_a_reload(rig, check):
    rig.replicas[1].findings = Findings(faults={check: "rank 1: w is wrong"})
    assert (await rig.publish()).replicas == ["r-0"]
    assert f"failed the {check}: rank 1: w is wrong" in rig.coordinator.status().replicas[1].reason
    rig.replicas[1].findings = Findings()
    await settle()
    assert (rig.states(), rig.restarts()) == (["serving"] * 2, [0, 0])


async def test_a_failed_audit_is_named_and_calls_for_a_new_engine(rig):
    rig.replicas[1].findings = STALE
    assert (await rig.publish()).replicas == ["r-0"]
    (event,) = rig.events("replica_restarting")
    assert event["replica"] == "r-1"
    assert "rank 3, layers.1.experts: moe_kernel was rebuilt" in event["reason"]


async def test_guards_that_only_record_leave_the_replica_serving(start):
    rig = await start("guards=record")
    rig.replicas[1].findings = STALE
    assert (await rig.publish(POISON)).replicas == ["r-0", "r-1"]
    assert set(rig.failed_checks()) == {("r-1", "audit"), ("r-0", "canary"), ("r-1", "canary")}
    await rig.generate(n=40)
    assert rig.states() == ["serving"] * 2


async def test_a_newer_publish_replaces_one_that_was_left_unfinished(rig):
    abandoned = await rig.begin(has_reference=True)
    asking = asyncio.create_task(rig.publisher.next_to_score(abandoned))
    await settle()
    newer = await rig.begin(has_reference=False)
    assert await asking is None
    with pytest.raises(PublishRejected, match="a newer publish"):
        await rig.write(abandoned, 1)
    await rig.publisher.reject(abandoned, "superseded")
    await rig.write(newer, 2)
    assert (await rig.commit(newer, 2)).version == 1


async def test_a_reload_that_finishes_after_close_commits_nothing(rig):
    async def slow_reload(*_):
        await asyncio.sleep(15)
        return Findings()

    rig.replicas[0].reload = slow_reload
    publishing = asyncio.create_task(rig.publish())
    await asyncio.sleep(5)
    await rig.coordinator.close()
    with pytest.raises(FleetError, match="the fleet is closed"):
        await publishing
    assert rig.coordinator.status().version == 0
