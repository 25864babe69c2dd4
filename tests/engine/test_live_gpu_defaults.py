"""A plan for one GPU, on real vLLM with a GPU's defaults. Only the kernels are the CPU's."""

import math
import os
import runpy
import sys
from contextlib import nullcontext

import pytest
import ray

from fleet import Fleet, FleetError, Sampling
from fleet.cluster import placement
from fleet.runs.records import read_events
from jobs.faults import actor_of, on_workers
from tests.support import forkserver, gpu_defaults
from tests.support.cluster import pretend_gpus
from tests.support.live import eventually, in_workers
from tests.support.models import distance, load, logprobs_of, perturbed
from tests.support.penalties import assert_penalized_across_a_publish

pytestmark = pytest.mark.engine

TEXT = list(range(1, 151))  # several KV blocks, and several chunks of prefill
NOISE = 0.03
TRL = """
import ray

def GRPOConfig(*_, use_cpu, **__):
    share = ray.get_runtime_context().get_assigned_resources()["GPU"]
    raise RuntimeError(f"{use_cpu=}, with {share} of GPU {ray.get_gpu_ids()[0]}")

GRPOTrainer = None
"""


@pytest.fixture(scope="module")
def fleet(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    engine = {"max_num_batched_tokens": 64, "max_num_seqs": 8, "block_size": 64}
    config = {"model": tiny_llama, "run_dir": folder / "run", "device": "cuda", "engine": engine}
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend_gpus(monkeypatch, 1)
        gpu_defaults.install(folder, monkeypatch)
        monkeypatch.setenv("VLLM_CACHE_ROOT", str(folder / "cold"))
        monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        monkeypatch.setattr(placement, "LOCAL_SECONDS", 2)
        config |= {"pools": {"a": {}}, "max_staleness": 1}
        with forkserver.serving(compiling=True), Fleet.start(config) as fleet:
            yield fleet


@pytest.fixture(scope="module", autouse=True)
def first_settings(fleet):
    """Of the first engine. A later one finds the model in the compile cache."""

    def settings(worker):
        config, decoder = worker.vllm_config, worker.get_model().model
        return {
            "mode": config.compilation_config.mode.name,
            "backend": config.compilation_config.backend,
            "just compiled": decoder.compiled and not decoder.was_aot_compile_fn_loaded_from_disk,
            "runner": type(worker.model_runner).__module__,
            "async": config.scheduler_config.async_scheduling,
            "chunked": config.scheduler_config.enable_chunked_prefill,
            "prefixes": config.cache_config.enable_prefix_caching,
            "executor": config.parallel_config.distributed_executor_backend,
            "multiprocessing": os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING"),
            "GPU": os.environ["CUDA_VISIBLE_DEVICES"],
        }

    return on_workers(fleet, "a-0", settings)


@pytest.fixture(scope="module", autouse=True)
def first_reloads(fleet):
    """What the first engine serves cold and after two reloads, beside the model that it should."""

    def served(model):
        (rollout,) = fleet.generate([TEXT], Sampling(max_tokens=8, ignore_eos=True)).rollouts
        return model, rollout, fleet.score([TEXT])[0]

    original, changed = load(fleet.model), perturbed(load(fleet.model), 0.5)
    answers = [served(original)]
    for model in changed, original:
        fleet.publish(model)
        answers.append(served(model))
    return answers, read_events(fleet.run_dir)


def test_the_engine_runs_as_on_a_gpu(first_settings):
    assert first_settings == [
        {
            "mode": "VLLM_COMPILE",
            "backend": "inductor",
            "just compiled": True,
            "runner": "vllm.v1.worker.cpu.model_runner",  # V2
            "async": True,
            "chunked": True,
            "prefixes": True,
            "executor": "uni",
            "multiprocessing": None,
            "GPU": "0",
        }
    ]


def test_a_model_that_was_just_compiled_is_reloaded(first_reloads):
    answers, events = first_reloads
    original, changed, _ = (model for model, *_ in answers)
    assert distance(logprobs_of(original, TEXT), logprobs_of(changed, TEXT)) > 10 * NOISE
    for model, rollout, scores in answers:
        expected = logprobs_of(model, TEXT + rollout.token_ids)
        assert distance(rollout.logprobs, expected[-8:]) < NOISE
        assert distance(scores, expected[:-8]) < NOISE
    assert "check_failed" not in {event["event"] for event in events}


def test_each_token_names_its_weights_though_steps_are_scheduled_ahead(fleet):
    original, changed = load(fleet.model), perturbed(load(fleet.model), 0.5)
    models = {fleet.publish(original).version: original}
    pending = fleet.submit([[5, 6]], Sampling(n=2, max_tokens=100, ignore_eos=True))
    fleet.generate([[7]], Sampling(max_tokens=3, ignore_eos=True))  # by now the others have begun
    models[fleet.publish(changed).version] = changed
    for rollout in pending.result().rollouts:
        assert (rollout.error, set(rollout.weight_versions)) == (None, set(models))
        sequence = rollout.prompt_ids + rollout.token_ids
        scores = {version: logprobs_of(model, sequence)[1:] for version, model in models.items()}
        named = [scores[version][i] for i, version in enumerate(rollout.weight_versions)]
        assert rollout.logprobs == pytest.approx(named, abs=5 * NOISE)


def test_penalties_count_the_tokens_from_before_a_publish(fleet):
    fleet.publish(model := load(fleet.model))
    assert_penalized_across_a_publish(fleet, model, 40)


def test_sampling_follows_its_seed_and_temperature(fleet):
    def draw(**sampling):
        batch = fleet.generate([TEXT], Sampling(max_tokens=6, ignore_eos=True, **sampling))
        return batch.rollouts[0]

    fleet.publish(model := load(fleet.model))
    first, again, other = (draw(seed=seed, temperature=0.7) for seed in (1, 1, 2))
    assert first.token_ids == again.token_ids != other.token_ids
    assert distance(first.logprobs, logprobs_of(model, TEXT + first.token_ids, 0.7)[-6:]) < NOISE


def test_a_nan_is_counted_and_the_next_publish_clears_it(fleet):
    def error():
        return fleet.generate([TEXT], Sampling(max_tokens=2)).rollouts[0].error

    in_workers(
        fleet, "a-0", lambda model: model.model.embed_tokens.weight.data.fill_(math.nan).ndim
    )
    assert error() == "non_finite"
    fleet.publish(load(fleet.model))
    assert error() is None


def test_a_replica_restarts_in_its_share_from_the_compile_cache(fleet):
    fleet.publish(changed := perturbed(load(fleet.model), 0.5))
    (before,) = fleet.status().replicas
    ray.kill(actor_of(fleet, "a-0"))
    eventually(
        lambda: (r := fleet.status().replicas[0]).pid != before.pid and r.state == "serving", 180
    )
    assert distance(fleet.score([TEXT])[0], logprobs_of(changed, TEXT)) < NOISE
    assert in_workers(fleet, "a-0", lambda m: m.model.was_aot_compile_fn_loaded_from_disk) == [True]


def test_an_outside_trainer_has_room_that_scaling_cannot_take(fleet):
    def share():
        return ray.get_gpu_ids(), ray.get_runtime_context().get_assigned_resources()["GPU"]

    task = ray.remote(share).options(**fleet.reserve_trainer())
    gpus, fraction = ray.get(task.remote(), timeout=60)
    assert (list(map(str, gpus)), fraction > 0.4) == (["0"], True)
    (replica,) = fleet._plan.pools
    assert 7 * replica.resources["GPU"] < 1
    with pytest.raises(FleetError, match=r"no room for a-\d.* GPU needed"):
        fleet.scale(7)


def test_the_trl_job_trains_on_the_gpu_that_it_reserved(fleet, monkeypatch):
    """A stand-in for TRL says where it was asked to train. The real one would need the GPU."""
    (fleet.run_dir.parent / "trl.py").write_text(TRL)  # on the workers' path, beside the plugin
    monkeypatch.setattr(Fleet, "start", lambda *_, **__: nullcontext(fleet))
    monkeypatch.setattr(sys, "argv", ["trl_grpo.py", "configs/local.yaml"])
    with pytest.raises(RuntimeError, match=r"use_cpu=False, with 0\.\d+ of GPU 0"):
        runpy.run_path("jobs/trl_grpo.py", run_name="__main__")
