"""The jobs as users run and stop them, on real engines with a tiny model."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.request import urlopen

import pytest

from fleet.control.cluster import private_environment
from fleet.runs.reader import read_events, read_steps
from tests.support.live import descendants, eventually, running
from tests.support.models import load

pytestmark = pytest.mark.engine

BIN = Path(sys.executable).parent
ONE_REPLICA = "pools.rollout.replicas=1"
ENDLESS = "train.steps=100000"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for_a_step(run):
    eventually(lambda: (run / "steps.jsonl").exists() and read_steps(run), seconds=300)


def engines(pid):
    found = [process for process in descendants(pid) if process.name().startswith("VLLM")]
    assert found
    return found


class Cluster:
    """As `ray start --head` makes one, on loopback and with a home of its own."""

    def __init__(self, home):
        self.home = home
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # no cloud metadata query
        dashboard = free_port()
        self.environment = (
            os.environ
            | private_environment()
            | {
                "HOME": str(home),
                "PATH": f"{BIN}:{os.environ['PATH']}",
                "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}",
                "VLLM_CACHE_ROOT": str(Path.home() / ".cache" / "vllm"),
                "VLLM_PLUGINS": "",  # as on a cluster where fleet is uploaded and not installed
            }
        )
        options = [
            f"--port={free_port()}",
            f"--dashboard-port={dashboard}",
            f"--dashboard-agent-listen-port={free_port()}",
            f"--ray-client-server-port={free_port()}",
            f"--temp-dir={home / 'ray'}",
            "--node-ip-address=127.0.0.1",
            "--object-store-memory=500000000",
        ]
        self.head = subprocess.Popen(
            [BIN / "ray", "start", "--head", "--block", *options], env=self.environment
        )

    def job(self, *arguments):
        command = [BIN / "ray", "job", *arguments]
        return subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=400
        )

    def submit(self, script, *overrides, options=()):
        command = ["python", script, "configs/local.yaml", *overrides]
        return self.job("submit", *options, "--working-dir", ".", "--", *command)

    def stop(self):
        processes = descendants(self.head.pid)
        self.head.terminate()
        self.head.wait(60)
        for process in running(processes):
            process.kill()


@pytest.fixture(scope="module")
def cluster():
    home = Path(tempfile.mkdtemp(prefix="ray-"))  # short: it holds Unix sockets
    cluster = Cluster(home)
    try:
        eventually(lambda: cluster.job("list").returncode == 0, seconds=120)
        yield cluster
    finally:
        cluster.stop()
        shutil.rmtree(home)


def test_a_submitted_job_trains_ahead_on_two_workers_and_keeps_its_run(cluster, tiny_llama):
    overrides = [f"model={tiny_llama}", "run_dir=kept", "train.steps=3", "train.workers=2"]
    overrides += ["max_staleness=1", ONE_REPLICA]
    result = cluster.submit("jobs/grpo.py", *overrides)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "step 3/3" in result.stdout
    assert "dashboard: http://127.0.0.1:" in result.stdout and "ssh -L" in result.stdout
    run = cluster.home / "kept"
    steps = read_steps(run)
    assert [(s["weight_version"], s["errors"]) for s in steps] == [(v, {}) for v in range(3)]
    assert steps[0]["rollouts"] > 32 == sum(step["rollouts"] for step in steps) / 3
    assert all(0 < step["metrics"]["mismatch_kl"] < 0.01 for step in steps)
    assert load(run / "checkpoints" / "step-000003").num_parameters() > 0


def test_a_loop_of_the_users_own_runs(cluster, tiny_llama, tmp_path):
    overrides = [f"model={tiny_llama}", f"run_dir={tmp_path}", ONE_REPLICA]
    result = cluster.submit("jobs/own_trainer.py", *overrides)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(read_steps(tmp_path)) == 5


def test_ray_job_stop_closes_the_run(cluster, tiny_llama, tmp_path):
    overrides = [f"model={tiny_llama}", f"run_dir={tmp_path}", ONE_REPLICA, ENDLESS]
    cluster.submit("jobs/grpo.py", *overrides, options=["--no-wait", "--submission-id=endless"])
    wait_for_a_step(tmp_path)
    processes = engines(cluster.head.pid)
    assert cluster.job("stop", "endless").returncode == 0
    eventually(lambda: not running(processes))
    assert "run_closed" in [event["event"] for event in read_events(tmp_path)]


def test_ctrl_c_closes_a_local_run_and_leaves_no_process(tiny_llama, tmp_path):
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
