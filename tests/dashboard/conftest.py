import pytest

from tests.support.runs import ScriptedRun


@pytest.fixture
def run(tmp_path):
    """It went wrong at step 5."""
    return ScriptedRun(tmp_path / "runs" / "mine", steps=4).step(failing=16, text="abcdef")
