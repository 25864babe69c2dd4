"""Real engines on a real Ray cluster of three hosts. The trainer's has no room for a replica."""

import sys

import pytest

from fleet.bench import hosts
from tests.nodes.scenarios import version
from tests.support.models import save

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(bool(hosts.obstacle()), reason=str(hosts.obstacle())),
]


@pytest.fixture(scope="module")
def cluster():
    with hosts.start_hosts([1 << 20, 2 << 30, 2 << 30]) as cluster:
        yield cluster


@pytest.mark.parametrize("scenario", ["a_replica_spans_two_hosts", "a_host_freezes_and_is_lost"])
def test_on_several_hosts(cluster, scenario, tmp_path):
    arguments = [scenario, save(version(0), tmp_path / "model"), tmp_path / "run", *cluster.names]
    result = cluster.run(sys.executable, "-m", "tests.nodes.scenarios", *arguments, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
