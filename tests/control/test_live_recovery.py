"""Faults planted in three real replicas of two ranks each. Restarts are slow, so they overlap."""

import copy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from fleet import Fleet, PublishRejected, Sampling
from fleet.runs.reader import read_events, read_steps
from jobs import faults
from tests.support.live import descendants, eventually, running
from tests.support.models import distance, logprobs_of, perturbed, save, tiny_model

pytestmark = pytest.mark.engine

ALL = ["r-0", "r-1", "r-2"]
SAMPLING = Sampling(n=12, max_tokens=12, ignore_eos=True)
NOISE = 0.05
RESTART_SECONDS = 400


def version(seed):
    """Unrelated weights for each seed, with routing that noise cannot flip."""
    return tiny_model("qwen3_moe", seed, num_experts_per_tok=4)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    model = version(0)
    model.generation_config.update(do_sample=True, top_k=1, max_new_tokens=2)  # must not apply
    config = {
        "model": save(model, tmp_path_factory.mktemp("moe")),
        "run_dir": tmp_path_factory.mktemp("run"),
        "pools": {"r": {"replicas": 3, "tensor_parallel": 2}},
        "engine": {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 24},
        "timeouts": {"heartbeat": 20, "reload": 20},
    }
    with Fleet.start(config) as fleet:
        yield fleet


@pytest.fixture
def events(fleet):
    """Those of one kind since the test began."""
    earlier = len(read_events(fleet.run_dir))
    return lambda kind: [e for e in read_events(fleet.run_dir)[earlier:] if e["event"] == kind]


def assert_serves(fleet, model, replicas=ALL):
    rollouts = fleet.generate([[5, 6, 7]], SAMPLING).rollouts
    assert {(r.replica, r.error) for r in rollouts} == {(name, None) for name in replicas}
    for rollout in rollouts:
        assert rollout.weight_versions == [fleet.status().version] * SAMPLING.max_tokens
        expected = logprobs_of(model, rollout.prompt_ids + rollout.token_ids)
        assert distance(rollout.logprobs, expected[-SAMPLING.max_tokens :]) < NOISE


def recovered(fleet):
    eventually(lambda: {r.state for r in fleet.status().replicas} == {"serving"}, RESTART_SECONDS)
    return [replica.restarts for replica in fleet.status().replicas]


def processes_of(fleet, *replicas):
    actors = [psutil.Process(faults.status_of(fleet, name).pid) for name in replicas]
    return actors + [process for actor in actors for process in descendants(actor.pid)]


def test_finite_weights_that_give_nan_roll_back_to_the_checkpoint(fleet):
    with pytest.raises(PublishRejected, match="canary: its output is not finite"):
        fleet.publish(faults.overflowing(version(1)))
    assert (fleet.status().version, recovered(fleet)) == (0, [0, 0, 0])
    assert_serves(fleet, version(0))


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
def test_a_wrong_load_in_one_rank_is_caught_and_loaded_again(fleet, events, fault, check, detail):
    model = version(len(detail))
    fault(fleet, "r-1")
    assert fleet.publish(model, reference=False).replicas == ["r-0", "r-2"]
    (failure,) = events("check_failed")
    assert (failure["replica"], failure["check"]) == ("r-1", check)
    assert detail in failure["detail"]
    assert recovered(fleet) == [0, 0, 0]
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


def test_a_replica_that_gives_too_many_nans_is_reloaded_within_the_step(fleet, events):
    fleet.publish(model := version(8))
    faults.plant_a_nan(fleet, "r-2")
    rollouts = fleet.generate([[5]], Sampling(n=60, max_tokens=2)).rollouts
    marked = [(r.replica, r.error) for r in rollouts if r.error]
    assert (set(marked), recovered(fleet)) == ({("r-2", "non_finite")}, [0, 0, 0])
    assert [event["check"] for event in events("check_failed")] == ["rollouts"]
    assert_serves(fleet, model)
    fleet.publish(model)
    assert read_steps(fleet.run_dir)[-1]["replicas"]["r-2"]["non_finite"] == len(marked)


def test_a_killed_store_is_replaced(fleet, events):
    faults.kill_the_store()
    assert fleet.publish(version(9)).replicas == ALL
    assert events("store_failed")


def test_a_rank_that_is_killed_or_stopped_while_generating(fleet):
    fleet.publish(model := version(10))
    doomed = processes_of(fleet, "r-0", "r-1")
    faults.signal_a_rank_in_generation(fleet, "r-0", signal.SIGKILL)
    faults.signal_a_rank_in_generation(fleet, "r-1", signal.SIGSTOP)
    assert_serves(fleet, model, ["r-2"])
    fleet.publish(model := version(11))
    assert read_steps(fleet.run_dir)[-1]["retried"]["replica_lost"] >= 4
    assert recovered(fleet) == [1, 1, 0]
    assert_serves(fleet, model)
    assert running(doomed) == []


def test_a_rank_that_is_killed_or_stopped_in_a_reload(fleet):
    doomed = processes_of(fleet, "r-1", "r-2")
    faults.signal_a_rank_in_a_reload(fleet, "r-1", signal.SIGKILL)
    faults.signal_a_rank_in_a_reload(fleet, "r-2", signal.SIGSTOP)
    model = version(12)
    assert fleet.publish(model).replicas == ["r-0"]
    assert recovered(fleet) == [1, 2, 1]
    assert_serves(fleet, model)
    assert running(doomed) == []


def test_a_killed_actor_is_replaced_while_the_command_line_resizes_the_pool(fleet):
    def command(*arguments):
        fleet_command = [sys.executable, "-m", "fleet", arguments[0], fleet.run_dir, *arguments[1:]]
        return subprocess.run(fleet_command, capture_output=True, text=True, timeout=500)

    def rows(result):
        assert result.returncode == 0, result.stderr
        return [line.split()[:2] for line in result.stdout.splitlines()[2:]]

    fleet.publish(model := version(13))
    doomed = processes_of(fleet, "r-0")
    faults.kill_the_actor(fleet, "r-0")
    with ThreadPoolExecutor() as threads:
        growing = threads.submit(command, "scale", "4")
        eventually(lambda: not running(doomed))
        assert ["r-3", "serving"] in rows(growing.result())
    recovered(fleet)
    assert_serves(fleet, model, [*ALL, "r-3"])

    surplus = processes_of(fleet, "r-2", "r-3")
    assert [replica.name for replica in fleet.scale(2).replicas] == ["r-0", "r-1"]
    eventually(lambda: not running(surplus))
    eventually(lambda: rows(command("status")) == [["r-0", "serving"], ["r-1", "serving"]])
    refused = command("scale", "0")
    assert (refused.returncode, "min_replicas" in refused.stderr) == (2, True)
    fleet.close()
    assert "no fleet is running" in command("status").stderr
