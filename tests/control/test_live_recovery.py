"""Faults planted in three real replicas of two ranks each. Restarts are slow, so they overlap."""

import copy
import inspect
import signal

import pytest
import torch

from fleet import PublishRejected, Sampling
from fleet.runs.records import read_steps
from jobs import faults
from tests.support.live import running
from tests.support.models import logprobs_of, perturbed
from tests.support.three_replicas import (
    ALL,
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
        (faults.drop_a_tensor, "ledger", f"rank 1: {faults.TENSOR} was never consumed"),
        (faults.double_a_tensor, "ledger", "rank 1: model.layers.1.self_attn."),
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


def test_a_bit_flipped_in_transit_touches_no_replica(fleet, events):
    with (
        faults.a_bit_flipped_in_transit(),
        pytest.raises(PublishRejected, match="bytes of lm_head"),
    ):
        fleet.publish(version(6))
    assert events("rolled_back") == []


@pytest.mark.parametrize("before_digests", [True, False])
def test_an_expert_that_is_one_small_step_stale_on_every_replica(fleet, events, before_digests):
    """It is caught by its bytes, or by the ledger if the loader takes old ones in their place."""
    fleet.publish(old := version(7))
    stale = old.model.layers[1].mlp.experts.down_proj[2].tolist()

    def keep_old(name, tensor):
        wanted = name == "model.layers.1.mlp.experts.2.down_proj.weight"
        return [torch.tensor(stale, dtype=tensor.dtype) if wanted else tensor]

    for replica in ALL:
        faults.edit_next_load(fleet, replica, keep_old, before_digests=before_digests)
    with pytest.raises(PublishRejected, match=r"experts\.2\.down_proj"):
        fleet.publish(perturbed(copy.deepcopy(old), 0.003))
    checks = {event["check"] for event in events("check_failed")}
    assert checks == {"digests" if before_digests else "ledger"}


def test_a_replica_that_gives_too_many_nans_is_reloaded_within_the_step(
    fleet, events, new_restarts
):
    fleet.publish(model := version(8))
    faults.plant_a_nan(fleet, "r-2")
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


def test_a_rank_that_is_killed_or_stopped_in_a_reload(fleet, new_restarts):
    doomed = processes_of(fleet, "r-1", "r-2")
    faults.signal_a_rank_in_a_reload(fleet, "r-1", signal.SIGKILL)
    faults.signal_a_rank_in_a_reload(fleet, "r-2", signal.SIGSTOP)
    model = version(12)
    assert fleet.publish(model).replicas == ["r-0"]
    assert new_restarts() == [0, 1, 1]
    assert_serves(fleet, model)
    assert running(doomed) == []
