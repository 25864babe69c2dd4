"""A prompt that crashes a real engine, and a checkpoint that changes under it."""

import pytest
from playwright.sync_api import expect

from fleet import Fleet, Sampling
from fleet.runs.records import read_events
from jobs import faults
from tests.support.browser import viewing
from tests.support.live import eventually
from tests.support.models import save, tiny_model

pytestmark = pytest.mark.engine

CRASHING = [13, 13, 13]  # as in the worker, which this process need not import


def start(folder, **engine):
    engine |= {"max_model_len": 64, "kv_cache_memory_bytes": 1 << 24}
    config = {"model": save(tiny_model(), folder / "model"), "run_dir": folder / "run"}
    config |= {"pools": {"r": {}}, "recovery": {"max_restarts": 1}, "engine": engine}
    return Fleet.start(config)


def test_a_prompt_that_crashes_the_engine_fails_alone_and_then_the_checkpoint_changes(tmp_path):
    """In one test, since restarts are slow."""
    with start(tmp_path, worker_cls="tests.support.crashing_worker.Worker") as fleet:
        rollouts = fleet.generate([[5], CRASHING, [6]], Sampling(n=8, max_tokens=4)).rollouts
        assert [r.error for r in rollouts] == [None] * 8 + ["crashed_engine"] * 8 + [None] * 8
        eventually(lambda: fleet.status().replicas[0].state == "serving", 400)
        assert fleet.status().replicas[0].restarts == 3

        (changed := tiny_model()).model.layers[1].mlp.down_proj.weight.data[0, 0] += 0.01
        save(changed, tmp_path / "changed")
        (tmp_path / "changed/model.safetensors").replace(tmp_path / "model/model.safetensors")
        faults.kill_the_actor(fleet, "r-0")
        (rollout,) = fleet.generate([[5]]).rollouts
        assert rollout.error == "replica_lost"
        assert "layers.1.mlp.down_proj.weight differs from the checkpoint" in rollout.error_detail
        (failure,) = (e for e in read_events(fleet.run_dir) if e["event"] == "check_failed")
        assert (failure["check"], failure["version"]) == ("digests", 0)
        assert fleet.publish(changed).replicas == ["r-0"]
    with viewing(fleet.run_dir, "step=1&view=checks") as page:
        expect(page.locator(".step tbody tr").first).to_contain_text(
            f"✕ digests: {failure['detail']}"
        )
