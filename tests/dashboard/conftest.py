import pytest

from fleet.runs import writer
from tests.support.runs import ScriptedRun


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(writer.os, "fsync", lambda _: None)


@pytest.fixture
def run(tmp_path):
    """It went wrong at step 5."""
    return ScriptedRun(tmp_path / "runs" / "mine", steps=4).step(failing=16, text="abcdef")
