"""The built-in loop learns over many steps, on two real replicas of a tiny model."""

import json
import subprocess
from statistics import fmean

import pytest

from fleet.runs.records import read_events, read_steps
from tests.support.cluster import BIN

pytestmark = [pytest.mark.engine, pytest.mark.long]

STEPS = 60


@pytest.mark.parametrize(
    ("model", "override"),
    [
        ("tiny_llama", "max_staleness=1"),
        ("tiny_llama", "colocate=true train.workers=2"),
        ("tiny_moe", "pools.rollout.profile=nvfp4"),
    ],
)
def test_the_reward_rises_and_no_check_raises_an_alarm(request, tmp_path, model, override):
    problems, run = tmp_path / "problems.jsonl", tmp_path / "run"
    problems.write_text("\n".join(json.dumps({"prompt": f"Say {n}"}) for n in range(20)))
    command = [BIN / "fleet", "run", f"model={request.getfixturevalue(model)}", f"run_dir={run}"]
    command += [f"task.dataset={problems}", "task.reward=tests.support.task:letters"]
    command += override.split()
    command += [f"train.steps={STEPS}", "train.prompts=4", "train.max_tokens=8"]
    subprocess.run([*command, "train.learning_rate=5e-4"], check=True, timeout=800)

    steps = [step for step in read_steps(run) if step["published"]]
    rewards = [step["metrics"]["reward_mean"] for step in steps]
    assert len(rewards) == STEPS and fmean(rewards[:3]) < 0.3 < 0.7 < fmean(rewards[-5:]), rewards
    assert [step["errors"] for step in steps] == [{}] * STEPS
    assert [event for event in read_events(run) if event["event"] == "check_failed"] == []
    if "colocate" in override:
        kinds = [e["event"] for e in read_events(run) if e["event"] in ("slept", "verified")]
        assert kinds == ["verified", *["slept", "verified"] * STEPS]
