"""Real engines on a real Ray cluster of several hosts. The trainer's has no room for a replica."""

import sys

import pytest

from fleet.bench import hosts
from tests.support.models import save
from tests.support.on_hosts import version

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(bool(hosts.obstacle()), reason=str(hosts.obstacle())),
]

RANK_BYTES = 2 << 30


@pytest.mark.parametrize(
    ("scenario", "ranks"),
    [
        ("a_replica_spans_two_hosts", [1, 1]),
        ("one_copy_crosses_to_a_host_of_two_ranks", [2]),
        ("a_host_freezes_and_is_lost", [1, 1]),
    ],
)
def test_on_several_hosts(scenario, ranks, tmp_path):
    folders = save(version(0), tmp_path / "model"), tmp_path / "run"
    with hosts.start_hosts([1 << 20, *(count * RANK_BYTES for count in ranks)]) as cluster:
        command = sys.executable, "-m", "tests.support.on_hosts", scenario, *folders, *cluster.names
        result = cluster.run(*command, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
