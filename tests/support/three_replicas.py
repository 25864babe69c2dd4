"""A fleet of three real replicas of two ranks each, to plant faults in."""

import psutil

from fleet import Fleet, Sampling
from jobs import faults
from tests.support.live import descendants, eventually
from tests.support.models import distance, logprobs_of, save, tiny_model

ALL = ["r-0", "r-1", "r-2"]
SAMPLING = Sampling(n=12, max_tokens=12, ignore_eos=True)
NOISE = 0.05
RESTART_SECONDS = 400


def version(seed):
    """Unrelated weights for each seed, with routing that noise cannot flip."""
    return tiny_model("qwen3_moe", seed, num_experts_per_tok=4)


def start(folder):
    model = version(0)
    model.generation_config.update(do_sample=True, top_k=1, max_new_tokens=2)  # must not apply
    config = {
        "model": save(model, folder / "model"),
        "run_dir": folder / "run",
        "pools": {"r": {"replicas": 3, "tensor_parallel": 2}},
        "engine": {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 24},
        "timeouts": {"heartbeat": 20, "reload": 16_000},
    }
    return Fleet.start(config)


def sample(fleet):
    return fleet.generate([[5, 6, 7]], SAMPLING).rollouts


def assert_serves(fleet, model, replicas=ALL):
    assert_come_from(sample(fleet), model, fleet.status().version, replicas)


def assert_come_from(rollouts, model, number, replicas=ALL):
    assert {(r.replica, r.error) for r in rollouts} == {(name, None) for name in replicas}
    for rollout in rollouts:
        assert rollout.weight_versions == [number] * SAMPLING.max_tokens
        expected = logprobs_of(model, rollout.prompt_ids + rollout.token_ids)
        assert distance(rollout.logprobs, expected[-SAMPLING.max_tokens :]) < NOISE


def recovered(fleet):
    """Waits until every replica serves, and gives how often each has restarted."""
    eventually(lambda: {r.state for r in fleet.status().replicas} == {"serving"}, RESTART_SECONDS)
    return [replica.restarts for replica in fleet.status().replicas]


def processes_of(fleet, *replicas):
    actors = [psutil.Process(faults.status_of(fleet, name).pid) for name in replicas]
    return actors + [process for actor in actors for process in descendants(actor.pid)]
