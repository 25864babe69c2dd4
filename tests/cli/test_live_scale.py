"""`fleet scale` and `fleet status` on a running fleet."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jobs import faults
from tests.support.live import eventually, running
from tests.support.three_replicas import ALL, assert_serves, processes_of, recovered, start, version

pytestmark = pytest.mark.engine


@pytest.fixture
def fleet(tmp_path):
    with start(tmp_path) as fleet:
        yield fleet


def test_a_killed_actor_is_replaced_while_the_command_line_resizes_the_pool(fleet):
    def command(*arguments):
        fleet_command = [sys.executable, "-m", "fleet", arguments[0], fleet.run_dir, *arguments[1:]]
        return subprocess.run(fleet_command, capture_output=True, text=True, timeout=500)

    def rows(result):
        assert result.returncode == 0, result.stderr
        return [line.split()[:2] for line in result.stdout.splitlines()[2:]]

    fleet.publish(model := version(13))
    doomed = processes_of(fleet, "r-0")
    faults.kill_the_actor(fleet, "r-0")
    with ThreadPoolExecutor() as threads:
        growing = threads.submit(command, "scale", "4")
        eventually(lambda: not running(doomed))
        assert ["r-3", "serving"] in rows(growing.result())
    recovered(fleet)
    assert_serves(fleet, model, [*ALL, "r-3"])

    surplus = processes_of(fleet, "r-2", "r-3")
    assert [replica.name for replica in fleet.scale(2).replicas] == ["r-0", "r-1"]
    eventually(lambda: not running(surplus))
    eventually(lambda: rows(command("status")) == [["r-0", "serving"], ["r-1", "serving"]])
    refused = command("scale", "0")
    assert (refused.returncode, "min_replicas" in refused.stderr) == (2, True)
    fleet.close()
    assert "no fleet is running" in command("status").stderr
