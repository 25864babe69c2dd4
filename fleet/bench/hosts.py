"""A real Ray cluster of several hosts on one machine: network namespaces on a private switch.

It needs root and iproute2. No host has a route to anything but the others.
"""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fleet.cluster.connection import private_environment
from fleet.errors import FleetError

PORT = 6379
START_SECONDS = 180


def obstacle() -> str | None:
    if os.geteuid() or not (shutil.which("ip") and shutil.which("tc")):
        return "network namespaces need root, ip and tc"
    return None


class Hosts:
    """The first is the head."""

    def __init__(self, names: list[str], home: Path) -> None:
        self.names = names
        self.environment = os.environ | private_environment()
        self.environment |= {
            "HOME": str(home),
            "VLLM_CACHE_ROOT": str(Path.home() / ".cache" / "vllm"),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_ADDRESS": f"{address(0)}:{PORT}",
            "GLOO_SOCKET_IFNAME": "eth0",
        }

    def run(self, *command: str, timeout: float) -> subprocess.CompletedProcess[str]:
        """On the head."""
        inside, env = ["ip", "netns", "exec", self.names[0], *command], self.environment
        return subprocess.run(inside, env=env, capture_output=True, text=True, timeout=timeout)


def address(index: int) -> str:
    return f"10.213.0.{index + 1}"


def processes_of(host: str) -> list[int]:
    return [int(pid) for pid in _run(f"ip netns pids {host}").split()]


def power_off(host: str) -> None:
    """Whatever runs in a namespace of ours was started by us."""
    for _ in range(3):  # one may have forked between the listing and the kill
        for pid in processes_of(host):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextmanager
def start_hosts(memory: Sequence[int], rate: str | None = None) -> Iterator[Hosts]:
    """One for each amount of memory that Ray may hand out. `rate` is tc's, such as 1gbit."""
    switch = f"fleet-{secrets.token_hex(4)}"
    names = [f"{switch}-{index}" for index in range(len(memory))]
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray-")))
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # no cloud metadata query
        for name in (switch, *names):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
        _wire(switch, names, rate)
        hosts = Hosts(names, home)
        for index, nbytes in enumerate(memory):
            stack.enter_context(_ray_node(hosts, index, nbytes, home))
        yield hosts


def _wire(switch: str, names: list[str], rate: str | None) -> None:
    _run(f"ip -n {switch} link add hub up type bridge")
    for index, name in enumerate(names):
        _run(f"ip -n {name} link add eth0 type veth peer name port{index} netns {switch}")
        _run(f"ip -n {switch} link set port{index} master hub up")
        _run(f"ip -n {name} address add {address(index)}/24 dev eth0")
        _run(f"ip -n {name} link set eth0 up")
        _run(f"ip -n {name} link set lo up")
        if rate:
            _run(f"tc -n {name} qdisc add dev eth0 root tbf rate {rate} burst 1mb latency 50ms")


@contextmanager
def _ray_node(hosts: Hosts, index: int, memory: int, home: Path) -> Iterator[None]:
    name, log = hosts.names[index], home / f"{index}.log"
    role = ["--head", f"--port={PORT}", "--include-dashboard=false", f"--temp-dir={home / 'ray'}"]
    command = [
        *("ip", "netns", "exec", name, sys.executable, "-u", "-m", "ray.scripts.scripts", "start"),
        *([f"--address={address(0)}:{PORT}"] if index else role),
        *(f"--node-ip-address={address(index)}", f"--memory={memory}", "--num-cpus=1"),
        *(f"--object-store-memory={400 << 20}", "--block"),
    ]
    with (
        open(log, "wb") as output,
        subprocess.Popen(command, env=hosts.environment, stdout=output, stderr=output) as node,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while b"Ray runtime started" not in log.read_bytes():
                if node.poll() is not None or time.monotonic() > deadline:
                    raise FleetError(f"a Ray node did not start: {log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield
        finally:
            power_off(name)


def _run(command: str) -> str:
    result = subprocess.run(command.split(), capture_output=True, text=True, timeout=30)
    if result.returncode:
        raise FleetError(f"`{command}` failed: {result.stderr.strip()}")
    return result.stdout
