"""Reach into live replicas and processes."""

import time
from contextlib import suppress

import psutil

from fleet.runs.records import read_steps
from jobs.faults import on_workers
from tests.support import forkserver


def in_workers(fleet, replica, function, *args):
    """Call function(model, *args) in each of a replica's vLLM workers."""
    return on_workers(fleet, replica, lambda worker: function(worker.get_model(), *args))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.2)
    return result


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def descendants(pid=None):
    found = forkserver.children(psutil.Process(pid))
    for process in found:  # which grows meanwhile
        found += forkserver.children(process)
    return found


def listening_addresses(processes):
    pids = {process.pid for process in processes}
    return {
        connection.laddr.ip.removeprefix("::ffff:")
        for connection in psutil.net_connections()
        if connection.pid in pids and connection.status == psutil.CONN_LISTEN
    }


def wait_for_a_step(run):
    eventually(lambda: (run / "steps.jsonl").exists() and read_steps(run), seconds=300)
