"""No process outlives its replica or its driver. The tests' fork server would help with that."""

import signal
import subprocess

import pytest

from fleet import Fleet, Sampling
from jobs import faults
from tests.support import forkserver
from tests.support.cluster import BIN
from tests.support.live import descendants, eventually, running, wait_for_a_step
from tests.support.three_replicas import processes_of

pytestmark = [pytest.mark.engine, pytest.mark.long]


@pytest.fixture(autouse=True)
def _ordinary_processes(monkeypatch):
    forkserver.bypass(monkeypatch)


def test_after_a_stopped_rank_a_killed_actor_and_a_close(tiny_llama, tmp_path):
    config = {"model": tiny_llama, "run_dir": tmp_path, "pools": {"r": {"tensor_parallel": 2}}}

    def served_after(restarts):
        (rollout,) = fleet.generate([[5]], Sampling(max_tokens=2)).rollouts
        assert (rollout.error, faults.status_of(fleet, "r-0").restarts) == (None, restarts)

    with Fleet.start(config | {"timeouts": {"heartbeat": 10}}) as fleet:
        doomed = processes_of(fleet, "r-0")
        faults.signal_a_rank_in_generation(fleet, "r-0", signal.SIGSTOP)
        served_after(1)
        assert running(doomed) == []

        doomed = processes_of(fleet, "r-0")
        faults.kill_the_actor(fleet, "r-0")
        served_after(2)
        assert running(doomed) == []
        doomed = processes_of(fleet, "r-0")
    assert len(doomed) >= 4 and running(doomed) == []


def test_after_the_driver_is_killed(tiny_llama, tmp_path):
    overrides = [f"model={tiny_llama}", f"run_dir={tmp_path}", "train.steps=100000"]
    with subprocess.Popen([BIN / "fleet", "run", *overrides], stdout=subprocess.DEVNULL) as driver:
        try:
            wait_for_a_step(tmp_path)
            processes = descendants(driver.pid)
            assert faults.named("VLLM", running(processes))
        finally:
            driver.kill()
    eventually(lambda: not running(processes))
