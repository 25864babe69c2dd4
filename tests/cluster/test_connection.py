"""The private Ray cluster, without engines."""

import os
import socketserver
import subprocess
import sys
import threading

import psutil
import pytest
import ray
from ray._private import auto_init_hook

from fleet import Fleet, FleetError
from fleet.cluster import connection, placement
from fleet.config import load_config
from fleet.plan import installed, make_plan
from tests.support import forkserver
from tests.support.live import descendants, eventually, listening_addresses, running

pytestmark = pytest.mark.engine


@pytest.fixture(autouse=True)
def _ordinary_processes(monkeypatch):
    forkserver.bypass(monkeypatch)


@pytest.fixture
def config(tiny_llama, tmp_path):
    return {"model": tiny_llama, "run_dir": tmp_path, "pools": {"a": {}}}


@pytest.fixture
def web_requests(monkeypatch):
    """The first line of each HTTP request that tries to leave the machine. None does."""
    lines = []

    class Proxy(socketserver.StreamRequestHandler):
        def handle(self):
            lines.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        yield lines
        proxy.shutdown()


def test_the_cluster_is_private_and_leaves_nothing(config, web_requests, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "")
    before, environment = set(descendants()), dict(os.environ)
    with connection.connect(make_plan(load_config(config))):
        home = ray.remote(lambda: os.environ["HOME"]).remote()
        assert ray.get(home, timeout=60) == os.environ["HOME"]
        processes = set(descendants()) - before
        assert listening_addresses(processes) == {"127.0.0.1"}
        stranger = subprocess.run(
            [
                sys.executable,
                "-c",
                f"import ray; ray.init('{ray.get_runtime_context().gcs_address}')",
            ],
            env=os.environ | {"RAY_AUTH_TOKEN": "wrong"},
            capture_output=True,
            timeout=120,
        )
        assert b"AuthenticationError" in stranger.stderr
    changed = {name for name, _ in environment.items() ^ os.environ.items()}
    changed.discard("PYTHONBREAKPOINT")  # every ray.init sets it
    assert (web_requests, running(processes), changed) == ([], [], set())


def test_a_call_that_comes_after_the_end_starts_no_other_cluster(config, monkeypatch):
    monkeypatch.setattr(auto_init_hook, "enable_auto_connect", True)
    with connection.connect(make_plan(load_config(config))):
        pass
    monkeypatch.setattr(ray, "init", lambda: pytest.fail("Ray would have started itself"))
    with pytest.raises(ray.exceptions.RaySystemError, match="not been started"):
        ray.put(1)


def test_an_orphan_that_ends_leaves_no_zombie(config):
    @ray.remote
    def orphan():
        return int(subprocess.check_output("sleep 1 >&- & echo $!", shell=True))

    with connection.connect(make_plan(load_config(config))):
        pid = ray.get(orphan.remote(), timeout=60)
        eventually(lambda: not psutil.pid_exists(pid), seconds=15)


def test_a_topology_that_cannot_run_here_says_why(config, monkeypatch):
    monkeypatch.setattr(placement, "LOCAL_SECONDS", 2)
    with connection.connect(make_plan(load_config(config))):
        with pytest.raises(FleetError, match=r"after 2 s.* no room for a-0: .* GiB of memory must"):
            Fleet.start(config, overrides=["device=cpu", f"engine.kv_cache_memory_bytes={1 << 50}"])
        monkeypatch.setattr(installed, "__version__", "0.0.1")
        with pytest.raises(FleetError, match=r"node 127.0.0.1 .* but the driver has 0\.0\.1"):
            Fleet.start(config)
        groups = ray.util.placement_group_table().values()
        assert {group["state"] for group in groups} == {"REMOVED"}
