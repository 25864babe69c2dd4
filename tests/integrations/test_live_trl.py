"""TRL's trainer on two real replicas of a small random MoE."""

import os

import pyarrow.parquet as pq
import pytest
import ray
from datasets import Dataset

from fleet import Fleet, FleetError, attach_trl
from fleet.runs.records import read_rewards, read_steps
from jobs.faults import compute_nans
from tests.support.browser import ids, viewing
from tests.support.cluster import free_port
from tests.support.models import distance, logprobs_of, save, tiny_model

trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
pytestmark = pytest.mark.engine

CHAT = [{"role": "user", "content": "Hi"}]
NOISE, SEQUENCE = 0.1, list(range(5, 60))


def version(number):
    return tiny_model("qwen3_moe", seed=number)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("trl")
    config = {
        "model": save(version(0), tmp_path / "model"),
        "run_dir": tmp_path / "run",
        "pools": {"rollout": {"replicas": 2}},
        "engine": {"max_model_len": 512, "enable_return_routed_experts": True},
        "max_staleness": 1,
        "recovery": {"max_non_finite": 100},
    }
    with Fleet.start(config), Fleet.connect() as fleet:  # as a trainer of another job would
        yield fleet


def publish_from_another_client(number):
    with Fleet.connect() as other:
        return other.publish(version(number)).version


def train_as_rank(fleet, rank, port, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    import trl

    def sums(completion_ids, **_):
        return [float(sum(ids)) for ids in completion_ids]

    sizes = {"per_device_train_batch_size": 4, "max_steps": 2, "max_completion_length": 8}
    settings = trl.GRPOConfig(folder, learning_rate=0.01, use_cpu=True, bf16=False, **sizes)
    trainer = trl.GRPOTrainer(
        fleet.model, sums, settings, Dataset.from_dict({"prompt": [CHAT] * 4})
    )
    attach_trl(trainer, fleet)
    trainer.train()
    return trainer.accelerator.num_processes, logprobs_of(trainer.model.eval(), SEQUENCE)


def test_trl_trains_on_two_ranks_with_a_group_that_spans_them(fleet, tmp_path):
    task, port = ray.remote(num_cpus=0, max_calls=1)(train_as_rank), free_port()
    before = fleet.status().version
    first, second = ray.get([task.remote(fleet, r, port, tmp_path) for r in (0, 1)], timeout=600)
    assert first == second and first[0] == 2
    steps = read_steps(fleet.run_dir)[-2:]
    assert [(s["weight_version"] - before, s["rollouts"]) for s in steps] == [(1, 8), (2, 8)]
    assert all(0 < s["metrics"]["mismatch_kl"] < 0.01 < s["metrics"]["entropy"] for s in steps)
    rewards = read_rewards(fleet.run_dir, last := steps[-1]["step"])
    rows = pq.read_table(fleet.run_dir / "rollouts", filters=[("step", "=", last)]).to_pylist()
    assert [rewards[row["id"]]["reward"] for row in rows] == [sum(row["token_ids"]) for row in rows]
    assert sum(one["advantage"] for one in rewards.values()) == pytest.approx(0, abs=1e-3)
    (served,) = fleet.score([SEQUENCE])
    assert distance(served, first[1]) < NOISE < distance(served, logprobs_of(version(0), SEQUENCE))
    with viewing(fleet.run_dir, f"step={last}") as page:
        earned = [rewards[name]["reward"] for name in ids(page)]
        shown = page.locator(".group").first.locator(".earned b").all_text_contents()
    assert [float(text.split()[-1]) for text in shown] == pytest.approx(earned, rel=0.01)
    assert len(shown) == 8


def test_trl_trains_lora_on_the_fleet_and_leaves_out_a_failed_rollout(fleet, tmp_path):
    batches = []

    def lengths(completion_ids, **_):
        if len(batches) == 1:  # the publish that ends this step would mend it
            fleet.generate = spoiled
        return [float(sum(ids)) for ids in completion_ids]

    def spoiled(*arguments, **options):
        del fleet.generate
        compute_nans(fleet, "rollout-1")
        return fleet.generate(*arguments, **options)

    class Watched(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batches.append(super()._generate_and_score_completions(inputs))
            return batches[-1]

    settings = trl.GRPOConfig(
        tmp_path, max_steps=3, max_completion_length=8, learning_rate=0.02, use_cpu=True, bf16=False
    )
    trainer = Watched(
        fleet.model,
        lengths,
        settings,
        prompts := Dataset.from_dict({"prompt": [CHAT] * 4}),
        peft_config=peft.LoraConfig(target_modules=["q_proj", "v_proj", "o_proj"]),
    )
    before = publish_from_another_client(3)  # so the trainer must publish before it draws
    attach_trl(trainer, fleet)
    trainer.train()
    assert [replica.restarts for replica in fleet.status().replicas] == [1, 1]  # for LoRA

    steps = read_steps(fleet.run_dir)[-3:]
    assert [step["weight_version"] - before for step in steps] == [1, 2, 3]
    assert [step["rollouts"] for step in steps] == [8] * 3
    assert all(step["metrics"]["reward_mean"] > 0 for step in steps)
    failed = batches[2]["tool_mask"][:, 0] == 0
    assert 0 < failed.sum() == steps[2]["non_finite"] < 8
    assert not batches[2]["advantages"][failed].any()
    assert batches[2]["advantages"].sum().item() == pytest.approx(0, abs=1e-3)
    history = [log for log in trainer.state.log_history if "loss" in log or "reward" in log]
    assert history[-1]["sampling/sampling_logp_difference/mean"] < NOISE
    (served,) = fleet.score([SEQUENCE])
    trained = logprobs_of(trainer.model.eval(), SEQUENCE)
    assert distance(served, trained) < NOISE < distance(served, logprobs_of(version(0), SEQUENCE))

    trainer.rollout_func([CHAT], trainer)
    publish_from_another_client(1)
    with pytest.raises(FleetError, match="another client has published"):
        trainer.rollout_func([CHAT], trainer)
    for name, refused in ("top_p", 0.9), ("min_p", 0.1):
        setattr(settings, name, refused)
        with pytest.raises(ValueError, match=name):
            attach_trl(trl.GRPOTrainer(fleet.model, lengths, settings, prompts), fleet)
