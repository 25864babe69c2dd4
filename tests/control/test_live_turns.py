"""Colocation on real replicas of a small MoE: BF16 on two ranks with LoRA, and NVFP4 on one."""

from pathlib import Path

import pytest
import torch

from fleet import Fleet, FleetError, PublishRejected, Sampling
from fleet.sync.checkpoint import read_checkpoint
from jobs import faults
from tests.support.live import eventually, in_workers
from tests.support.models import adapted, distance, logprobs_of, nudged, save, tiny_model
from tests.support.three_replicas import NOISE, RESTART_SECONDS, version

pytestmark = pytest.mark.engine

SEQUENCE = list(range(10, 300, 3))
POOLS = {"bf16": {"tensor_parallel": 2}, "nvfp4": {"profile": "nvfp4"}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("turns")
    config = {"model": save(version(0), folder / "model"), "run_dir": folder / "run"}
    config |= {"pools": POOLS, "colocate": True, "lora": {"rank": 8}, "train": None}
    config["engine"] = {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 24}
    with Fleet.start(config) as fleet:
        cold = scores(fleet)
        with fleet.trainer_turn():
            pass
        assert scores(fleet) == cold  # version 0, which no later test could reach
        yield fleet


def scores(fleet):
    return [fleet.score([SEQUENCE], pool=pool)[0] for pool in POOLS]


def test_sleep_destroys_the_weights_and_a_publish_wakes_them_verified(fleet, events):
    def is_gone(model):
        return all(p.isnan().all() for p in model.parameters() if p.is_floating_point())

    model = version(1)
    with fleet.trainer_turn():
        assert [replica.state for replica in fleet.status().replicas] == ["asleep"] * 2
        assert in_workers(fleet, "bf16-0", is_gone) == [True, True]
        with pytest.raises(FleetError, match="until the trainer's turn ends"):
            fleet.generate([[5]], pool="bf16")
    report = fleet.publish(model)
    assert distance(scores(fleet)[0], logprobs_of(model, SEQUENCE)) < NOISE
    (verified,) = events("verified")
    assert (verified["version"], [*verified["replicas"]]) == (report.version, report.replicas)
    assert report.replicas == ["bf16-0", "nvfp4-0"] and not events("check_failed")


def test_they_wake_on_the_published_weights_and_adapter_bit_for_bit(fleet, events):
    peft = pytest.importorskip("peft")
    fleet.publish(adapted(version(2), peft.LoraConfig(target_modules=["q_proj", "o_proj"])).eval())
    before = scores(fleet)
    with fleet.trainer_turn():
        pass
    assert scores(fleet) == before and not events("check_failed")
    with pytest.raises(PublishRejected), fleet.trainer_turn():
        fleet.publish(faults.overflowing(version(3)))
    assert scores(fleet) == before


@pytest.mark.long
def test_an_adapter_alone_wakes_on_the_checkpoint(fleet, events):
    peft = pytest.importorskip("peft")
    with fleet.trainer_turn():
        model = adapted(version(0), peft.LoraConfig(target_modules=["q_proj", "o_proj"])).eval()
    fleet.publish(model, adapter_only=True)
    before = scores(fleet)
    assert distance(before[0], logprobs_of(model, SEQUENCE)) < NOISE
    with fleet.trainer_turn():
        pass
    assert scores(fleet) == before and not events("check_failed")


def test_a_buffer_that_is_dropped_and_never_restored_is_caught(fleet, events):
    def plant(worker):
        from fleet.engine.audit.sleep import KeptTensors

        restore = KeptTensors.restore
        buffer = worker.get_model().model.layers[0].self_attn.rotary_emb.cos_sin_cache
        # Far beyond the canary's prompts, and zero as fresh GPU memory is.
        KeptTensors.restore = lambda kept: restore(kept) or buffer[64:].zero_()

    fleet.publish(version(4))
    before = scores(fleet)
    faults.on_workers(fleet, "nvfp4-0", plant)
    with fleet.trainer_turn():
        pass
    eventually(lambda: fleet.score([[5, 6]], pool="bf16") and events("check_failed"))
    (failure,) = events("check_failed")
    assert (failure["replica"], failure["check"]) == ("nvfp4-0", "wake")
    assert "cos_sin_cache is not what it was before the engine slept" in failure["detail"]
    eventually(lambda: faults.status_of(fleet, "nvfp4-0").state == "serving", RESTART_SECONDS)
    assert scores(fleet) == before


@pytest.mark.parametrize(("after", "checks"), [("wake_up", []), ("fleet_after_load", ["live"])])
def test_the_checkpoint_read_again_over_published_weights_reaches_no_rollout(
    fleet, events, after, checks
):
    """One optimizer step from the checkpoint, which no canary could tell from it."""

    def plant(worker):
        from fleet.engine import lora

        def call_and_read(*args, **kwargs):
            delattr(worker, after)
            result = getattr(worker, after)(*args, **kwargs)
            stored = read_checkpoint(Path(worker.model_config.model))
            with lora.unwrapped(model := worker.get_model()), torch.inference_mode():
                model.load_weights(pair for pair in stored if "self_attn" in pair[0])
            return result

        setattr(worker, after, call_and_read)

    def rollout():
        greedy = Sampling(max_tokens=8, temperature=0)
        return fleet.generate([SEQUENCE], greedy, pool="nvfp4").rollouts[0]

    fleet.publish(nudged(version(0)))
    before = rollout()
    faults.on_workers(fleet, "nvfp4-0", plant)
    with fleet.trainer_turn():
        pass
    assert rollout() == before
    assert [failure["check"] for failure in events("check_failed")] == checks


def one_replica(model, folder, **engine):
    engine |= {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 24}
    config = {"model": model, "run_dir": folder, "pools": {"r": {}}, "engine": engine}
    return Fleet.start(config | {"colocate": True, "train": None})


@pytest.mark.parametrize(
    ("worker", "fault"),
    [("RereadingWorker", "is not what was loaded when it woke"), ("MovingWorker", "new address")],
)
def test_an_engine_that_wakes_wrongly_does_not_start(tiny_llama, tmp_path, worker, fault):
    with pytest.raises(FleetError, match=fault):
        one_replica(tiny_llama, tmp_path, worker_cls=f"tests.support.stale_worker.{worker}")


def test_a_layer_that_no_publish_carries_outlasts_every_sleep(tiny_llama, tmp_path):
    """As a vision tower must. Here the worker is told that images lack a norm."""

    def plant(worker):
        from fleet.engine.replay import FromImage

        begin = FromImage.begin

        def begin_without(store, sums):
            store.names = store.names - {"model.norm.weight"}
            begin(store, sums)

        FromImage.begin = begin_without

    with one_replica(tiny_llama, tmp_path) as fleet:
        faults.on_workers(fleet, "r-0", plant)
        for seed in 1, 2:
            with fleet.trainer_turn():
                model = tiny_model(seed=seed)
            fleet.publish(model)
            assert distance(fleet.score([SEQUENCE])[0], logprobs_of(model, SEQUENCE)) < NOISE
