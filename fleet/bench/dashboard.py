"""Opens a run of 10,000 steps and 64 replicas in a browser, and then updates it.

The real writer writes one step of scripted rollouts, with its events, and that is repeated. Each
visit is to a new server, which has read nothing, from a browser that has cached nothing.
"""

import json
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

import psutil

from fleet import ErrorKind, FleetError, Rollout
from fleet.bench.measure import Result, compare, paired, scratch, timed
from fleet.dashboard.run import Run
from fleet.packed import Packed
from fleet.runs.records import json_line, read_events, read_steps
from fleet.runs.writer import RunWriter

STEPS, REPLICAS = 10_000, [f"rollout-{index}" for index in range(64)]
FIGURES = {"trainer_gap": 0.012345, "peer_gap": 0.001234, "builds": 1, "conversions": 5000}
AWAIT = """async (shown) => {
  for (let i = 0; !document.querySelector(shown); i++) {
    if (i > 3000) throw new Error(`no ${shown}`);
    await new Promise((later) => setTimeout(later, 10));
  }
  return performance.now();
}"""
CHROMIUM = which("chromium") or which("chromium-browser") or which("google-chrome")
LOOPBACK_ONLY = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


def measure() -> Iterator[Result]:
    if not (CHROMIUM and find_spec("playwright")):
        raise FleetError("it needs Chromium on the PATH, and `pip install playwright`")
    with scratch() as root, chromium() as browser:
        templates = _templates(root / "template")
        (folder := root / "run").mkdir()
        _append(folder, range(1, STEPS + 1), *templates)
        shown = paired(lambda: _visit(browser, folder), rounds=5)
        lines = (line for file in folder.glob("*.jsonl") for line in file.read_bytes().splitlines())
        parsing = timed(lambda: sum(len(json.loads(line)) for line in lines))
        name, charts = f"opening {STEPS:,} steps, beside json.loads", shown.pop("charts")
        yield Result(name, charts, "s", parsing, "at most 2 s", charts <= 2, shown)

        (run := Run(folder)).update()
        appended = _append(folder, [STEPS + 1], *templates)
        before = psutil.Process().io_counters().read_chars
        run.update()
        read = psutil.Process().io_counters().read_chars - before
        yield compare("read by an update, beside appended", read, "bytes", appended, at_most=2)


@contextmanager
def chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", *LOOPBACK_ONLY]
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=CHROMIUM, args=flags) as browser,
    ):
        yield browser


@contextmanager
def dashboard(folder: Path) -> Iterator[str]:
    """Starts `fleet dashboard`, and gives its address."""
    command = [sys.executable, "-m", "fleet", "dashboard", str(folder), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


def _visit(browser: Any, folder: Path) -> dict[str, float]:
    """Seconds until the verdict, and until the first screen's charts."""
    with dashboard(folder) as address, browser.new_page() as page:
        page.goto(address, wait_until="commit")
        parts = {"verdict": ".headline", "charts": "[data-chart=heat][data-drawn]"}
        return {name: page.evaluate(AWAIT, selector) / 1000 for name, selector in parts.items()}


def _templates(folder: Path) -> tuple[list[Any], list[Any]]:
    """A sound step and one with errors, and the events of each."""
    writer = RunWriter(folder, "model: m")
    for failing in (None, "rollout-17"):
        for name in REPLICAS * 16:
            error = ErrorKind.NON_FINITE if name == failing else None
            rollout = Rollout(prompt_ids=[1], token_ids=[2] * 500, replica=name, error=error)
            writer.add(
                Packed.of(rollout), tag="train", call=0, prompt_index=0, sample_index=0, seed=0
            )
        writer.log({"reward_mean": 0.5, "mismatch_kl": 0.002, "grad_norm": 1.5})
        writer.event("verified", version=1, replicas=dict.fromkeys(REPLICAS, FIGURES))
        writer.event("published", version=1, replicas=REPLICAS)
        writer.end_step({"stage": 2.0, "drain": 0.1, "load": 1.0, "verify": 0.2}, published=True)
    return read_steps(folder), read_events(folder)[:2]


def _append(folder: Path, numbers: Iterable[int], records: list[Any], events: list[Any]) -> int:
    """Returns the number of bytes."""
    with open(folder / "steps.jsonl", "ab") as steps, open(folder / "events.jsonl", "ab") as log:
        before = steps.tell() + log.tell()
        for step in numbers:
            log.writelines(json_line(event | {"step": step, "version": step}) for event in events)
            record = records[step % 97 == 0] | {"step": step, "weight_version": step - 1}
            steps.write(json_line(record))
        return steps.tell() + log.tell() - before
