"""The staleness bound, on a real request whose replica is away for two publishes."""

import asyncio
import os
import time

import pytest
import ray

from fleet import Fleet, Sampling
from fleet.runs.records import read_steps
from jobs.faults import actor_of
from tests.support.live import eventually, in_workers
from tests.support.models import distance, logprobs_of, save, tiny_model

pytestmark = pytest.mark.engine

TOKENS, NOISE = 60, 0.05


def test_a_request_that_waited_past_the_bound_starts_over(tmp_path):
    passes = tmp_path / "passes"

    def slow_down(model):
        def count(*_):
            with passes.open("a") as file:
                file.write(".")
            time.sleep(0.5)

        model.model.layers[0].register_forward_pre_hook(count)

    async def die_once_interrupted(llm):
        async def abort_and_die(names, abort=llm.abort):
            await abort(names)
            await asyncio.sleep(2)  # for the tokens so far to reach the coordinator
            os._exit(1)

        llm.abort = abort_and_die

    gated = {"worker_cls": "tests.support.gated_worker.GatedWorker"}
    config = {
        "model": save(tiny_model(seed=0), tmp_path / "model"),
        "run_dir": tmp_path / "run",
        "pools": {"stays": {}, "dies": {"engine": gated}},
        "engine": {"max_model_len": 64},
        "max_staleness": 1,
    }
    with Fleet.start(config) as fleet:
        (closed := tmp_path / "model" / "closed").touch()
        in_workers(fleet, "dies-0", slow_down)
        ray.get(actor_of(fleet, "dies-0").bypass.remote(die_once_interrupted), timeout=60)
        pending = fleet.submit([[5, 6]], Sampling(max_tokens=TOKENS, ignore_eos=True), pool="dies")
        eventually(lambda: passes.exists() and len(passes.read_text()) > 2)
        for seed in (1, 2):
            assert fleet.publish(tiny_model(seed=seed)).replicas == ["stays-0"]
        closed.unlink()
        (rollout,) = pending.result().rollouts

    assert (rollout.error, rollout.weight_versions) == (None, [2] * TOKENS)
    expected = logprobs_of(tiny_model(seed=2), rollout.prompt_ids + rollout.token_ids)[-TOKENS:]
    assert distance(rollout.logprobs, expected) < NOISE
    assert read_steps(tmp_path / "run")[-1]["retried"] == {"too_stale": 1}
