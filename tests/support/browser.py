"""The dashboard's page in headless Chromium, served by the real command."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.sync_api import expect

from fleet.bench.dashboard import CHROMIUM, chromium, dashboard

PHONE, LAPTOP = {"width": 360, "height": 740}, {"width": 1280, "height": 720}
RELEASED, CHARTS = Path(__file__).parents[1] / "released", 9
NOT_FOUND = "status of 404"  # Chromium logs it, though the page expects and shows it
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
expect.set_options(timeout=60_000)


@contextmanager
def watched(browser):
    """A page that must log no error, and run nothing that a test has put in a run's text."""
    errors = []
    with browser.new_page(viewport=LAPTOP) as page:
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        yield page
        assert page.evaluate("window.injected") is None
    assert [error for error in errors if NOT_FOUND not in error] == []


@contextmanager
def viewing(folder, place=""):
    """For a test of something else to look at the run that it has made. Not in an event loop."""
    if not CHROMIUM:
        pytest.skip("the rest needs Chromium")
    with dashboard(folder) as address, chromium() as browser, watched(browser) as page:
        page.goto(f"{address}/#{place}")
        yield page


def report_of(folder, file):
    command = [sys.executable, "-m", "fleet", "report", folder, "-o", file]
    subprocess.run(command, check=True, timeout=100)
    return file.as_uri()


def place_of(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def chart(page, name, expression):
    return page.locator(f"[data-chart={name}][data-drawn]").evaluate(f"chart => {expression}")


def lines(page, name):
    """Each line of a chart, as its values by step."""
    layers = chart(page, name, "chart.chart.layers.filter(layer => layer.glyph == 'line')")
    return [{point["x"]: point["y"] for point in layer["shapes"]} for layer in layers]


def bars(page, name):
    """Each kind of bar, as its heights by step."""
    layers = chart(page, name, "chart.chart.layers.filter(layer => layer.name)")
    return {
        layer["name"]: {
            round(b["left"] / 2 + b["right"] / 2): b["top"] - b["bottom"] for b in shapes
        }
        for layer in layers
        if (shapes := layer["shapes"])
    }


def settle(page):
    """Wait until the page shows what its address asks for."""
    page.evaluate(
        "async () => { await new Promise((later) => setTimeout(later, 50)); await soon(); }"
    )


def ids(page):
    """Of the rollouts that are shown."""
    settle(page)
    return page.locator(".rollout .about a").all_text_contents()
