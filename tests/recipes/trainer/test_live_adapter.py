"""`fleet run` with `lora`, on real engines."""

import subprocess

import pytest

from fleet.bench.tiny import save_as_released
from fleet.runs.records import read_events, read_steps
from tests.support.cluster import BIN
from tests.support.models import save, tiny_model
from tests.support.runs import optimizer_state

pytestmark = pytest.mark.engine

SMALL = "pools.rollout.replicas=1 task.workers=1 train.prompts=2 train.max_tokens=8 resume=true"
LORA = "lora.rank=4 train.learning_rate=3e-3 train.kl_weight=1e-6"
PICTURES = "task.dataset=shapes task.held_out=0"


def run(model, folder, options):
    command = [BIN / "fleet", "run", f"model={model}", f"run_dir={folder}"]
    command += f"{SMALL} {LORA} task.reward=tests.support.task:letters {options}".split()
    return subprocess.run(command, capture_output=True, text=True, timeout=400)


def assert_trained(model, folder, steps):
    """The engines follow the adapter, much more closely than the model without it does."""
    published = [e for e in read_events(folder) if e["event"] == "published"]
    whole = (model / "model.safetensors").stat().st_size
    assert len(published) >= steps and all(0 < event["bytes"] < whole / 10 for event in published)
    assert [event for event in read_events(folder) if event["event"] == "check_failed"] == []
    records = [step for step in read_steps(folder) if step["published"]]
    assert [step["errors"] for step in records] == [{}] * steps
    last = records[-1]["metrics"]
    assert last["mismatch_kl"] < last["reference_kl"] / 10
    state = optimizer_state(max((folder / "checkpoints").iterdir()))
    assert state["updates"] == steps and all(".lora_" in name for name in state["masters"])


def test_an_adapter_is_trained_on_images_published_alone_and_resumed(tmp_path):
    model, folder = save(tiny_model("idefics3"), tmp_path / "model"), tmp_path / "run"
    for steps in 2, 3:
        done = run(model, folder, f"{PICTURES} train.steps={steps}")
        assert done.returncode == 0, done.stderr
    assert_trained(model, folder, 3)
    refused = run(model, folder, f"{PICTURES} lora.rank=8")
    assert refused.returncode == 2 and "lora: the run began with rank 4" in refused.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_vl", f"{PICTURES} train.workers=2"),
        ("gemma3", PICTURES),
        ("qwen3_5", PICTURES),
        ("glm4_moe", "colocate=true"),
    ],
)
def test_vllm_serves_all_that_the_trainer_adapts(kind, options, tmp_path):
    model = save_as_released(tiny_model(kind), tmp_path / "model")
    done = run(model, tmp_path / "run", f"{options} train.steps=3")
    assert done.returncode == 0, done.stderr
    assert_trained(model, tmp_path / "run", 3)


@pytest.mark.long
def test_an_adapter_on_fp8_is_distilled_while_it_generates_and_then_evaluated(tmp_path):
    model, teacher = (save(tiny_model(seed=seed), tmp_path / str(seed)) for seed in (0, 1))
    options = f"pools.rollout.profile=fp8 pools.teacher.model={teacher} train.algorithm=distill"
    done = run(model, folder := tmp_path / "run", f"{options} max_staleness=1 train.steps=8")
    assert done.returncode == 0, done.stderr
    steps = [step for step in read_steps(folder) if step["published"]]
    assert [(s["errors"], s["metrics"]["teacher_errors"]) for s in steps] == [({}, 0)] * 8
    assert "check_failed" not in {event["event"] for event in read_events(folder)}
    assert steps[-1]["metrics"]["mismatch_kl"] < steps[-1]["metrics"]["reference_kl"] / 2

    command = [BIN / "fleet", "eval", f"model={model}", f"run_dir={tmp_path / 'eval'}"]
    command += f"{options} pools.rollout.replicas=1 task.held_out=4".split()
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0 and "teacher_kl" in done.stdout, done.stderr
