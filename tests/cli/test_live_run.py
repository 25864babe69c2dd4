"""`fleet run` as users start and stop it, on real engines with a tiny model."""

import json
import os
import signal
import subprocess
from urllib.request import urlopen

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from fleet.runs.records import read_events, read_steps
from tests.support import forkserver
from tests.support.browser import viewing
from tests.support.cluster import BIN
from tests.support.live import descendants, eventually, running, wait_for_a_step

pytestmark = pytest.mark.engine

ONE_REPLICA = "pools.rollout.replicas=1"
ENDLESS = "train.steps=100000"


@pytest.mark.long
def test_the_loop_learns_and_an_evaluation_that_a_kill_cut_short_runs(tiny_llama, tmp_path):
    begun = [{"role": "user", "content": "Begun"}, {"role": "assistant", "content": "It is"}]
    files = {"train": ["One", "Two", "<user>Templated<assistant>", begun], "held": ["Hold", "Six"]}
    for name, prompts in files.items():
        rows = (json.dumps({"prompt": prompt}) for prompt in prompts)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    run, stall = tmp_path / "run", tmp_path / "stall"
    command = [BIN / "fleet", "run", f"model={tiny_llama}", f"run_dir={run}", "resume=true"]
    command += [f"task.dataset={tmp_path}/train.jsonl", f"task.held_out={tmp_path}/held.jsonl"]
    command += ["task.reward=tests.support.task:letters", "task.workers=1", "task.eval_every=99"]
    command += [ONE_REPLICA, "train.steps=10", "train.max_tokens=8", "train.learning_rate=3e-3"]

    stalling = os.environ | {"STALL": str(stall)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=stalling) as driver:
        try:
            next(line for line in driver.stdout if line.startswith("held out"))
            stall.touch()
            next(line for line in driver.stdout if line.startswith("step 10/10"))
            processes = descendants(driver.pid)
        finally:
            driver.kill()
    eventually(lambda: not running(processes))
    subprocess.run(command, check=True, timeout=300)

    metrics = [step["metrics"] for step in read_steps(run)]
    rewards = [one["reward_mean"] for one in metrics if "reward_mean" in one]
    before, after = (one["eval_reward_mean"] for one in metrics if "eval_reward_mean" in one)
    assert len(rewards) == 10 and rewards[0] < 0.2 and min(rewards[-3:]) > 0.5, rewards
    assert before < 0.5 < after
    decode = AutoTokenizer.from_pretrained(tiny_llama).decode
    given = set(map(decode, pq.read_table(run / "rollouts")["prompt_ids"].to_pylist()))
    assert given > {"<user>Templated<assistant>", "<user>Begun<assistant>It is"}


def test_ctrl_c_closes_a_local_run_and_leaves_no_process(tiny_llama, tmp_path, monkeypatch):
    forkserver.bypass(monkeypatch)
    overrides = [f"model={tiny_llama}", f"run_dir={tmp_path}", ONE_REPLICA, ENDLESS]
    with subprocess.Popen(
        [BIN / "fleet", "run", *overrides],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as driver:
        try:
            wait_for_a_step(tmp_path)
            processes = descendants(driver.pid)
            lines = iter(driver.stderr.readline, b"")
            address = next(line for line in lines if b"dashboard" in line).split()[-1].decode()
            assert b'"running"' in urlopen(f"{address}/api/runs", timeout=100).read()
            os.killpg(driver.pid, signal.SIGINT)  # a terminal signals the whole group
            _, errors = driver.communicate(timeout=90)
        finally:
            driver.kill()
    assert driver.returncode == 130
    assert b"Traceback" not in errors
    eventually(lambda: not running(processes))
    assert read_events(tmp_path)[-1]["event"] == "run_closed"
    with viewing(tmp_path) as page:
        expect(page.locator(".notice")).to_contain_text("This run was interrupted at")


def test_a_run_that_crashes_says_why_on_its_dashboard(tiny_llama, tmp_path):
    (tmp_path / "broken.py").write_text("def reward(completion): raise KeyError('planted')")
    overrides = [f"model={tiny_llama}", "run_dir=run", ONE_REPLICA, "task.reward=broken:reward"]
    overrides += ["task.workers=1", "train.max_tokens=2"]
    assert subprocess.run([BIN / "fleet", "run", *overrides], cwd=tmp_path, timeout=300).returncode
    with viewing(tmp_path / "run") as page:
        expect(page.locator(".summary .badge")).to_have_text("crashed")
        expect(page.locator(".summary")).to_contain_text("with its reward: KeyError: 'planted'")
