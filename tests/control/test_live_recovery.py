"""Faults planted in three real replicas of two ranks each. Restarts are slow, so they overlap."""

import asyncio
import copy
import inspect
import re
import signal
from random import Random

import pytest
import torch

from fleet import PublishRejected, Sampling
from fleet.bench.faults import (
    flip_a_live_bit,
    keep_a_stale_expert,
    load_another_ranks_shard,
    swap_two_live_experts,
)
from fleet.runs.records import read_steps
from jobs import faults
from tests.support.live import running
from tests.support.models import logprobs_of, perturbed
from tests.support.three_replicas import (
    ALL,
    SAMPLING,
    assert_come_from,
    assert_serves,
    processes_of,
    recovered,
    sample,
    start,
    version,
)

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with start(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@pytest.fixture(scope="module", autouse=True)
def first_publish(fleet):
    """Of finite weights that give NaN. Only the first can roll back to the checkpoint."""
    with pytest.raises(PublishRejected) as rejection:
        fleet.publish(faults.overflowing(version(1)))
    return rejection, fleet.status().version, recovered(fleet), sample(fleet)


@pytest.fixture
def new_restarts(fleet):
    """Waits until every replica serves, and gives each one's restarts since the test began."""
    before = recovered(fleet)
    return lambda: [now - then for now, then in zip(recovered(fleet), before, strict=True)]


@pytest.fixture(autouse=True)
def _all_serving(request, new_restarts):
    """A test that does not count restarts itself must cause none."""
    yield
    restarts = new_restarts()
    if "new_restarts" not in inspect.signature(request.function).parameters:
        assert restarts == [0, 0, 0]


def test_finite_weights_that_give_nan_roll_back_to_the_checkpoint(first_publish):
    rejection, in_service, restarts, rollouts = first_publish
    assert rejection.match("canary: its output is not finite")
    assert (in_service, restarts) == (0, [0, 0, 0])
    assert_come_from(rollouts, version(0), 0)


@pytest.mark.parametrize("reference", [None, False])
def test_a_large_correct_update_passes(fleet, events, reference):
    model = version(1 + (reference is None)).train()
    assert fleet.publish(model, reference=reference).replicas == ALL
    (verified,) = events("verified")
    assert ["trainer_gap" in one for one in verified["replicas"].values()] == [
        reference is None
    ] * 3
    assert model.model.training
    assert_serves(fleet, model)


def test_weights_that_are_not_the_trainers_roll_back_to_the_last_publish(fleet):
    fleet.publish(good := version(3))
    with pytest.raises(PublishRejected, match="from the trainer's"):
        fleet.publish(
            version(4).state_dict(),
            reference=lambda sequences: [logprobs_of(version(5), s) for s in sequences],
        )
    assert_serves(fleet, good)
    with pytest.raises(PublishRejected, match="could not score the canary: ZeroDivisionError"):
        fleet.publish(version(4), reference=lambda _: 1 / 0)
    assert_serves(fleet, good)


@pytest.mark.parametrize(
    ("fault", "check", "detail"),
    [
        (faults.drop_a_tensor, "digests", f"{faults.TENSOR} differs"),
        (faults.flip_a_bit, "digests", f"rank 1: {faults.TENSOR} differs from what was sent"),
        (faults.spoil_next_load, "canary", "from its pool's"),
    ],
)
def test_a_wrong_load_in_one_rank_is_caught_and_loaded_again(
    fleet, events, new_restarts, fault, check, detail
):
    model = version(len(detail))
    fault(fleet, "r-1")
    assert fleet.publish(model, reference=False).replicas == ["r-0", "r-2"]
    (failure,) = events("check_failed")
    assert (failure["replica"], failure["check"]) == ("r-1", check)
    assert detail in failure["detail"]
    assert new_restarts() == [0, 0, 0]
    assert_serves(fleet, model)


def test_weights_that_pass_on_one_replica_of_three_leave_all_three_serving(fleet):
    fleet.publish(good := version(18))
    for replica in "r-0", "r-2":
        faults.spoil_next_load(fleet, replica)
    with pytest.raises(PublishRejected, match="only 1 of 3 replicas of r did"):
        fleet.publish(version(19))
    assert_serves(fleet, good)


def test_a_bit_flipped_in_transit_touches_no_replica(fleet, events):
    with (
        faults.a_bit_flipped_in_transit(),
        pytest.raises(PublishRejected, match=r"the bytes of \S+ differ"),
    ):
        fleet.publish(version(6))
    assert events("rolled_back") == []


def test_an_expert_that_is_one_small_step_stale_on_every_replica(fleet, events):
    fleet.publish(old := version(7))
    stale = old.model.layers[1].mlp.experts.down_proj[2].chunk(2, dim=1)[1].tolist()

    def keep_old(name, part):
        if name == "model.layers.1.mlp.experts.2.down_proj.weight":
            part.copy_(torch.tensor(stale))

    for replica in ALL:
        faults.edit_next_load(fleet, replica, keep_old)
    with pytest.raises(PublishRejected, match=r"experts\.2\.down_proj"):
        fleet.publish(perturbed(copy.deepcopy(old), 0.003))
    assert {event["check"] for event in events("check_failed")} == {"digests"}


def test_a_kernel_that_keeps_one_stale_expert_on_every_replica(fleet, events):
    """Not even the values differ, so only the poison can show that it was not written."""
    fleet.publish(model := version(14))
    for replica in ALL:
        faults.on_last_rank(fleet, replica, lambda w: keep_a_stale_expert(w, Random(0)))
    with pytest.raises(PublishRejected, match="w2_weight was not written by the load"):
        fleet.publish(model)
    assert {event["check"] for event in events("check_failed")} == {"conversion"}
    assert_serves(fleet, model)


def test_one_bit_that_a_conversion_gets_wrong_is_outvoted(fleet, events, new_restarts):
    def flip(name, part):
        if name == faults.TENSOR:
            faults.flip_lowest_bit(part, 5)

    faults.edit_next_load(fleet, "r-0", flip, after_checksums=True)
    model = version(15)
    assert fleet.publish(model).replicas == ["r-1", "r-2"]
    (failure,) = events("check_failed")
    assert failure["detail"] == f"rank 1: {faults.TENSOR} differs from that of like replicas"
    assert new_restarts() == [0, 0, 0]
    assert_serves(fleet, model)


def test_a_shard_on_the_wrong_rank_is_named(fleet, events):
    faults.on_last_rank(fleet, "r-2", lambda w: load_another_ranks_shard(w, Random(0)))
    assert fleet.publish(version(16)).replicas == ["r-0", "r-1"]
    assert [(e["replica"], e["check"]) for e in events("check_failed")] == [("r-2", "digests")]


def streamed(fleet):
    async def collect():
        return [rollout async for _, rollout in fleet.stream([[5, 6, 7]], SAMPLING)]

    return asyncio.run(collect())


def scored(fleet):
    assert len({tuple(scores) for _ in ALL for scores in fleet.score([[5, 6, 7]])}) == 1
    return []


@pytest.mark.parametrize(
    ("damage", "ask"),
    [
        (flip_a_live_bit, sample),
        (swap_two_live_experts, streamed),
        (swap_two_live_experts, scored),
    ],
)
def test_nothing_that_damaged_weights_gave_is_handed_over(fleet, events, damage, ask):
    fleet.publish(model := version(17))
    faults.on_last_rank(fleet, "r-1", lambda worker: damage(worker, Random(1)))
    if rollouts := ask(fleet):
        assert_come_from(rollouts, model, fleet.status().version, {r.replica for r in rollouts})
    (failure,) = events("check_failed")
    assert (failure["replica"], failure["check"]) == ("r-1", "live")
    assert re.fullmatch(r"rank 1: \S+weight has changed since it was loaded", failure["detail"])
    recovered(fleet)
    assert_serves(fleet, model)
    fleet.publish(model)
    assert not rollouts or read_steps(fleet.run_dir)[-1]["retried"]["replica_lost"] >= 1


def test_a_nan_in_a_live_weight_is_counted_and_named(fleet, events):
    faults.plant_a_nan(fleet, "r-0")
    assert {(r.replica, r.error) for r in sample(fleet) if r.error} == {("r-0", "non_finite")}
    assert "rank 1: model.norm.weight has changed" in events("check_failed")[0]["detail"]


def test_a_replica_that_gives_too_many_nans_is_reloaded_within_the_step(
    fleet, events, new_restarts
):
    fleet.publish(model := version(8))
    faults.compute_nans(fleet, "r-2")
    rollouts = fleet.generate([[5]], Sampling(n=60, max_tokens=2)).rollouts
    marked = [(r.replica, r.error) for r in rollouts if r.error]
    assert (set(marked), new_restarts()) == ({("r-2", "non_finite")}, [0, 0, 0])
    assert [event["check"] for event in events("check_failed")] == ["rollouts"]
    assert_serves(fleet, model)
    fleet.publish(model)
    assert read_steps(fleet.run_dir)[-1]["replicas"]["r-2"]["non_finite"] == len(marked)


def test_a_killed_store_is_replaced(fleet, events):
    faults.kill_the_store()
    assert fleet.publish(version(9)).replicas == ALL
    assert events("store_failed")


def test_a_rank_that_is_killed_or_stopped_while_generating(fleet, new_restarts):
    fleet.publish(model := version(10))
    doomed = processes_of(fleet, "r-0", "r-1")
    faults.signal_a_rank_in_generation(fleet, "r-0", signal.SIGKILL)
    faults.signal_a_rank_in_generation(fleet, "r-1", signal.SIGSTOP)
    rollouts = sample(fleet)
    served = {rollout.replica for rollout in rollouts}
    assert served - {"r-0"} == {"r-2"}  # r-0 may be back before r-1 misses its heartbeat
    assert_come_from(rollouts, model, fleet.status().version, served)
    fleet.publish(model := version(11))
    assert read_steps(fleet.run_dir)[-1]["retried"]["replica_lost"] >= 4
    assert new_restarts() == [1, 1, 0]
    assert_serves(fleet, model)
    assert running(doomed) == []


def test_a_rank_that_is_killed_or_stopped_in_a_reload(fleet, events, new_restarts):
    doomed = processes_of(fleet, "r-1", "r-2")
    faults.signal_a_rank_in_a_reload(fleet, "r-1", signal.SIGKILL)
    faults.signal_a_rank_in_a_reload(fleet, "r-2", signal.SIGSTOP)
    model = version(12)
    assert fleet.publish(model).replicas == ["r-0"]
    reasons = {event["replica"]: event["reason"] for event in events("replica_restarting")}
    assert "made no progress in" in reasons["r-2"]
    assert new_restarts() == [0, 1, 1]
    assert_serves(fleet, model)
    assert running(doomed) == []
