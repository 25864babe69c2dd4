"""The jobs as users submit and stop them, on real engines with a tiny model."""

import pytest

from fleet.runs.records import read_events, read_steps
from jobs.faults import named
from tests.support.cluster import start_cluster
from tests.support.live import descendants, eventually, running, wait_for_a_step
from tests.support.models import load

pytestmark = pytest.mark.engine

ONE_REPLICA = "pools.rollout.replicas=1"
ENDLESS = "train.steps=100000"


def engines(pid):
    found = named("VLLM", descendants(pid))
    assert found
    return found


@pytest.fixture(scope="module")
def cluster():
    with start_cluster() as cluster:
        yield cluster


def test_a_submitted_job_trains_its_own_task_ahead_on_two_workers(cluster, tiny_llama, tmp_path):
    rows = "question,answer,trouble\r\n" + "One,1,\r\nTwo,2,\r\nThree,3,\r\nFour,4,raise\r\n"
    (data := tmp_path / "rows.csv").write_text(rows, encoding="utf-8-sig")
    overrides = [f"model={tiny_llama}", "run_dir=kept", "train.steps=3", "train.workers=2"]
    overrides += ["max_staleness=1", ONE_REPLICA, "task.prompt_column=question", "task.workers=1"]
    overrides += ["train.prompts=4"]
    (held := tmp_path / "held.csv").write_text(rows.replace("\n", "\nNot ", 4))
    overrides += [f"task.dataset={data}", f"task.held_out={held}", "train.max_tokens=12"]
    result = cluster.submit("jobs/grpo.py", *overrides, "task.reward=tests.support.task:by_row")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "step 3/3" in result.stdout and "held out, after 3 steps" in result.stdout
    assert "[8 in the reward, the first with \"KeyError: 'planted'\"]" in result.stdout
    assert "dashboard: http://127.0.0.1:" in result.stdout and "ssh -L" in result.stdout
    run = cluster.home / "kept"
    *steps, last = read_steps(run)
    assert [step["metrics"]["reward_errors"] for step in steps] == [8] * 3
    assert (last["tags"]["eval"]["rollouts"], last["metrics"]["eval_reward_errors"]) == (4, 1)
    assert "in moody" in (run / "logs" / "task.log").read_text()
    assert [(s["weight_version"], s["errors"]) for s in steps] == [(v, {}) for v in range(3)]
    assert steps[0]["rollouts"] > 32 == sum(step["rollouts"] for step in steps) / 3
    assert all(0 < step["metrics"]["mismatch_kl"] < 0.01 for step in steps)
    assert load(run / "checkpoints" / "step-000003").num_parameters() > 0


def test_a_loop_of_the_users_own_runs(cluster, tiny_llama, tmp_path):
    overrides = [f"model={tiny_llama}", f"run_dir={tmp_path}", ONE_REPLICA]
    result = cluster.submit("jobs/own_trainer.py", *overrides)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(read_steps(tmp_path)) == 5


def test_trls_trainer_runs_as_a_job(cluster, tiny_llama, tmp_path):
    pytest.importorskip("trl")
    overrides = [f"model={tiny_llama}", f"run_dir={tmp_path}", ONE_REPLICA]
    result = cluster.submit("jobs/trl_grpo.py", *overrides)
    assert result.returncode == 0, result.stdout + result.stderr
    steps = [(s["weight_version"], s["rollouts"], s["published"]) for s in read_steps(tmp_path)]
    assert steps == [(0, 0, True), (1, 8, True), (2, 8, True), (3, 8, True)]


def test_ray_job_stop_closes_the_run(cluster, tiny_llama, tmp_path):
    overrides = [f"model={tiny_llama}", f"run_dir={tmp_path}", ONE_REPLICA, ENDLESS]
    cluster.submit("jobs/grpo.py", *overrides, options=["--no-wait", "--submission-id=endless"])
    wait_for_a_step(tmp_path)
    processes = engines(cluster.head.pid)
    assert cluster.job("stop", "endless").returncode == 0
    eventually(lambda: not running(processes))
    assert "run_closed" in [event["event"] for event in read_events(tmp_path)]
