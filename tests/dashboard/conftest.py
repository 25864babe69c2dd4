import pytest

from fleet.bench.dashboard import chromium, dashboard
from tests.support.browser import watched
from tests.support.runs import ScriptedRun


@pytest.fixture
def run(tmp_path):
    """It went wrong at step 5."""
    return ScriptedRun(tmp_path / "runs" / "mine", steps=4).step(failing=16, text="abcdef")


@pytest.fixture(scope="module")
def address(root):
    """Of a dashboard on the module's own `root`."""
    with dashboard(root) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched(browser) as page:
        yield page
