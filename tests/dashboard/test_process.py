import re
import socket
import urllib.request

import pytest

from fleet import ErrorKind
from fleet.config import Dashboard
from fleet.dashboard import process


@pytest.fixture
def said(monkeypatch):
    lines = []
    for level in ("info", "warning"):
        monkeypatch.setattr(process.logger, level, lambda text, *args: lines.append(text % args))
    return lines


@pytest.mark.engine
def test_it_takes_a_free_port_feeds_the_sinks_and_ends_with_the_run(run, said, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("FLEET_TOKEN", "secret")
    monkeypatch.setenv("HOME", str(run.folder))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        settings = Dashboard(taken.getsockname()[1], ["tensorboard", "wandb"])
        with process.dashboard_process(run.folder, settings):
            address = re.search(r"(http://\S+)/\?token=\$FLEET_TOKEN", said[0])[1] + "/api/runs"
            with pytest.raises(OSError, match="401"):
                urllib.request.urlopen(address, timeout=60)
            answer = urllib.request.urlopen(f"{address}?token=secret", timeout=60)
            assert b"16 of 144" in answer.read()
            run.step(failing=1, error=ErrorKind.TIMEOUT)
    for pattern in ("tensorboard/events.*", "wandb/offline-*/*.wandb"):
        assert b"errors/timeout" in next(run.folder.glob(pattern)).read_bytes()
    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(address, timeout=60)


def test_one_that_cannot_start_does_not_stop_the_run(run, said, monkeypatch):
    monkeypatch.setattr(process.sys, "executable", "/missing")
    with process.dashboard_process(run.folder, Dashboard(port=0)):
        assert said[0].startswith("the dashboard did not start: FileNotFoundError")
