"""verl's and TRL's files and rewards, unedited, through `fleet run` and `fleet eval`."""

import json
import subprocess
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from fleet.runs.records import read_rewards, read_steps
from tests.support.browser import viewing
from tests.support.cluster import BIN
from tests.support.runs import optimizer_state

pytestmark = pytest.mark.engine

SMALL = "pools.rollout.replicas=1 task.workers=1 train.prompts=3 train.samples=4 train.max_tokens=8"
VERL_REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, ground_truth) == ("openai/gsm8k", str(extra_info["index"] + 2))
    return {"score": sum(map(str.isalpha, solution_str)), "index": extra_info["index"], "pred": ""}
"""
TRL_REWARDS = """
def letters(completions, level, **kwargs):
    counts = [sum(map(str.isalpha, completion[0]["content"])) for completion in completions]
    return [count if one else None for count, one in zip(counts, level)]

async def stopped(prompts, completions, **kwargs):
    return [float(completion[0]["content"][-1:] in tuple("aeiou")) for completion in completions]
"""


def fleet(folder, command):
    arguments = [BIN / "fleet", *command.split(), *SMALL.split()]
    return subprocess.check_output(arguments, cwd=folder, text=True, timeout=400)


def stored(run):
    """Each rollout, with the record of its reward."""
    rows = pq.read_table(run / "rollouts").to_pylist()
    return [row | read_rewards(run, row["step"])[row["id"]] for row in rows]


def write_verls_task(folder):
    rows = [
        {
            "data_source": "openai/gsm8k",
            "prompt": [{"role": "user", "content": f'{index} + 2? Answer after "####".'}],
            "ability": "math",
            "reward_model": {"style": "rule", "ground_truth": str(index + 2)},
            "extra_info": {"split": "train", "index": index},
        }
        for index in range(9)
    ]
    pq.write_table(pa.Table.from_pylist(rows), folder / "train.parquet")
    (folder / "gsm8k.py").write_text(VERL_REWARD)
    return "task.dataset=train.parquet task.reward=gsm8k.py run_dir=run"


def test_verls_file_and_reward_train_a_mixture_of_experts_on_its_own_routing(tiny_moe, tmp_path):
    recipe = "train.algorithm=dapo train.updates=3 train.kl_weight=0.01 train.replay_routing=true"
    recipe += " train.steps=2 train.warmup_steps=2 train.learning_rate=2e-3"
    fleet(tmp_path, f"run model={tiny_moe} {write_verls_task(tmp_path)} {recipe}")

    run = tmp_path / "run"
    steps = [step["metrics"] for step in read_steps(run)]
    assert [(m["reward_errors"], m["learning_rate"]) for m in steps] == [(0, 1e-3), (0, 2e-3)]
    for metrics in steps:
        assert metrics["mismatch_kl"] < 0.002 and metrics["entropy"] > 1
        assert metrics["clipped_fraction"] > 0 and metrics["reference_kl"] > 0
    assert optimizer_state(run / "checkpoints/step-000002")["updates"] == 6
    rows = stored(run)
    assert sum(row["advantage"] is not None for row in rows) == 2 * 3 * 4
    for row in rows:
        assert row["reward"] == sum(map(str.isalpha, row["text"]))
        assert row["label"] == f"train.parquet, row {row['parts']['compute_score/index'] + 1:.0f}"


def test_trls_file_and_two_rewards_train_and_the_checkpoint_evaluates_alike(tiny_llama, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"Say {n}"}], "level": n % 2} for n in range(9)]
    (tmp_path / "data.json").write_text(json.dumps(rows, indent=2))
    (tmp_path / "rewards.py").write_text(TRL_REWARDS)
    task = "task.dataset=data.json task.reward=[rewards:letters,rewards:stopped] task.held_out=3"
    task += " task.reward_weights=[1,10] task.eval_samples=2 task.eval_temperature=0"
    task += " train.stop=[a,e,i,o,u] train.algorithm=gspo train.updates=2 train.steps=2"
    shown = fleet(tmp_path, f"run model={tiny_llama} run_dir=run {task} train.learning_rate=3e-3")

    *steps, last = (step["metrics"] for step in read_steps(tmp_path / "run"))
    assert "pass@2" in shown and all(metrics["grad_norm"] > 0 for metrics in steps)
    rows, decode = stored(tmp_path / "run"), AutoTokenizer.from_pretrained(tiny_llama).decode
    for row in rows:
        parts, text = row["parts"], decode(row["token_ids"])
        assert row["reward"] == parts.get("letters", 0) + 10 * parts["stopped"]
        assert ("letters" in parts) == (decode(row["prompt_ids"]).split("Say ")[1][0] in "1357")
        assert parts["stopped"] == bool(set(text.removesuffix("<eos>")) & set("aeiou"))
    first = [row["parts"]["stopped"] for row in rows if (row["step"], row["tag"]) == (1, "train")]
    assert 0 < steps[0]["reward/stopped"] == fmean(first) < 1

    shown = fleet(tmp_path, "eval run/config.yaml model=run/checkpoints/step-000002")
    results = {f"eval_{line.split()[0]}": line.split()[1] for line in shown.splitlines()[1:]}
    assert (results.pop("eval_rollouts"), results.pop("eval_errors")) == ("6", "0")
    assert {name: float(one) for name, one in results.items()} == pytest.approx(last, abs=1e-3)
    assert len(read_steps(tmp_path / "run")) == 3
    with viewing(tmp_path / "run") as page:
        expect(page.locator(".summary .badge")).to_have_text("finished")


@pytest.mark.long
def test_a_run_resumes_on_another_number_of_workers(tiny_llama, tmp_path):
    command = f"run model={tiny_llama} {write_verls_task(tmp_path)} resume=true train.updates=2"
    for steps, workers in enumerate([2, 3, 1], 1):
        fleet(tmp_path, f"{command} train.steps={steps} train.workers={workers}")
    state = optimizer_state(max((tmp_path / "run/checkpoints").iterdir()))
    assert (state["steps"], state["updates"]) == (3, 6)
    assert len({row["id"] for row in stored(tmp_path / "run")}) == 3 * 3 * 4
