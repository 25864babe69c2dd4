"""Starts drivers, Ray's workers and vLLM's engine cores by forking a process that imported vLLM.

Importing vLLM is nine tenths of an engine's start, and a replica does it twice. While the server
runs, such a process hands its arguments, environment and descriptors to it (site/sitecustomize.py),
and stays as a stand-in for the fork (server.py). Two idle daemons of Ray's are left out.

A fork is not the child of the process that asked for it, and has made its imports already. Tests of
what that could hide, such as the cleaning up of orphans, call `bypass` and get ordinary processes.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

HERE = Path(__file__).parent
VARIABLE = "TESTS_FORK_SERVER"


@contextmanager
def serving(*, compiling=False):
    """For all processes that are started meanwhile. The first ones wait for its imports."""
    # torch reads these as it is imported. A pool of threads would not survive the fork.
    on_import = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "0" if compiling else "1"}
    with (
        tempfile.TemporaryDirectory(prefix="forks-") as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        pytest.MonkeyPatch.context() as patch,
    ):
        listener.bind(f"{folder}/socket")
        listener.listen()
        command = [sys.executable, "-P", HERE / "server.py", folder, str(listener.fileno())]
        with subprocess.Popen(
            command,
            env=os.environ | on_import,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        ):
            listener.close()  # so that callers fail, and do not wait, if the server has failed
            patch.setenv(VARIABLE, folder)
            patch.setenv("PYTHONPATH", str(HERE / "site"), prepend=os.pathsep)
            yield


def bypass(monkeypatch):
    monkeypatch.delenv(VARIABLE)


def children(process):
    """The process tree as it would be without the server: a fork is its stand-in's child."""
    found = []
    with suppress(psutil.NoSuchProcess, FileNotFoundError):
        found += [child for child in process.children() if not _is_server(child)]
        if folder := os.environ.get(VARIABLE):
            found.append(psutil.Process(int(os.readlink(f"{folder}/{process.pid}"))))
    return found


def _is_server(process):
    with suppress(psutil.NoSuchProcess):
        return str(HERE / "server.py") in process.cmdline()
