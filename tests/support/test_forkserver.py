"""A fork must behave as the process that it replaces, or the engine tests would prove less."""

import multiprocessing
import os
import signal
import sys
import time

import psutil
import pytest
import setproctitle

from tests.support.live import descendants, eventually, running

pytestmark = pytest.mark.engine


def report_and_wait(pipe):
    setproctitle.setproctitle("renamed")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    pipe.send((os.getpid(), os.getcwd(), os.environ["GIVEN"], "vllm" in sys.modules))
    time.sleep(120)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 7), (signal.SIGKILL, -9)])
def test_it_inherits_from_its_stand_in_and_ends_with_it(tmp_path, monkeypatch, number, status):
    monkeypatch.setenv("GIVEN", "late")
    monkeypatch.chdir(tmp_path)
    ours, theirs = multiprocessing.Pipe()
    stand_in = multiprocessing.get_context("spawn").Process(target=report_and_wait, args=[theirs])
    stand_in.start()
    assert ours.poll(120)
    pid, *inherited = ours.recv()
    assert inherited == [str(tmp_path), "late", True]
    fork = psutil.Process(pid)
    assert (descendants(stand_in.pid), fork.name()) == ([fork], "renamed")
    os.kill(stand_in.pid, number)
    stand_in.join(60)
    assert stand_in.exitcode == status
    eventually(lambda: not running([fork]))
