"""A Ray cluster that jobs are submitted to."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from fleet.cluster import nodes
from fleet.cluster.connection import private_environment, using
from fleet.plan import installed
from tests.support.live import descendants, eventually, running

BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def pretend_gpus(monkeypatch, count, gpu_bytes=16 * 10**9, capability=90):
    """The next private cluster counts so many GPUs, and its node claims a CUDA build of vLLM."""
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", f'{{"GPU": {count}}}')
    monkeypatch.setattr(nodes, "_gpus", lambda: [(gpu_bytes, capability)])
    monkeypatch.setattr(nodes, "_versions", lambda: (installed.fleet_version(), "0.36.0"))


class Cluster:
    """As `ray start --head` makes one, on loopback and with a home of its own."""

    def __init__(self, home, jobs):
        self.home = home
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # no cloud metadata query
        dashboard, port = free_port(), free_port()
        self.address = f"127.0.0.1:{port}"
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
            f"--port={port}",
            f"--include-dashboard={jobs}",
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
        self.head.kill()  # or it would drain for half a minute
        self.head.wait(60)
        for process in running(processes):
            with suppress(psutil.NoSuchProcess):  # it has noticed that the head is gone
                process.kill()


@contextmanager
def start_cluster(*, jobs=True):
    """Only with `jobs` has it the dozen processes that `ray job` talks to."""
    home = Path(tempfile.mkdtemp(prefix="ray-"))  # short: it holds Unix sockets
    cluster = Cluster(home, jobs)
    try:
        eventually((home / "ray" / "ray_current_cluster").exists, seconds=300)
        yield cluster
    finally:
        cluster.stop()
        shutil.rmtree(home)


def joined(cluster):
    """This process and its children have the environment of one of the cluster's jobs."""
    variables = {name: cluster.environment[name] for name in private_environment()}
    return using(variables | {"RAY_ADDRESS": cluster.address})


@contextmanager
def serving(config, folder):
    """A process of `fleet serve`, and its address."""
    (file := folder / "serve.yaml").write_text(json.dumps(config))
    command = [BIN / "fleet", "serve", file, "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield SimpleNamespace(url=process.stdout.readline().split()[-1], process=process)
        finally:
            process.kill()
