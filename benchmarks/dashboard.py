"""Open a run of 10,000 steps x 64 replicas, then update it: python -m benchmarks.dashboard

The real writer writes one step of scripted rollouts, with its events, and that is repeated. Each
visit is to a new server, which has read nothing, from a browser that has cached nothing.
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from fleet import ErrorKind, Rollout
from fleet.dashboard.run import Run
from fleet.runs.reader import read_events, read_steps
from fleet.runs.records import json_line
from fleet.runs.writer import RunWriter
from tests.support.browser import chromium, dashboard

STEPS, REPLICAS, ROUNDS = 10_000, [f"rollout-{index}" for index in range(64)], 5
FIGURES = {"trainer_gap": 0.012345, "peer_gap": 0.001234, "builds": 1, "conversions": 5000}
AWAIT = """async (shown) => {
  for (let i = 0; !document.querySelector(shown); i++) {
    if (i > 3000) throw new Error(`no ${shown}`);
    await new Promise((later) => setTimeout(later, 10));
  }
  return performance.now();
}"""


def templates(folder):
    """A sound step and one with errors, and the events of each."""
    writer = RunWriter(folder, "model: m")
    for failing in (None, "rollout-17"):
        for name in REPLICAS * 16:
            error = ErrorKind.NON_FINITE if name == failing else None
            rollout = Rollout(prompt_ids=[1], token_ids=[2] * 500, replica=name, error=error)
            writer.add(rollout, tag="train", call=0, prompt_index=0, sample_index=0, seed=0)
        writer.log({"reward_mean": 0.5, "mismatch_kl": 0.002, "grad_norm": 1.5})
        writer.event("verified", version=1, replicas=dict.fromkeys(REPLICAS, FIGURES))
        writer.event("published", version=1, replicas=REPLICAS)
        writer.end_step({"stage": 2.0, "drain": 0.1, "load": 1.0, "verify": 0.2}, published=True)
    return read_steps(folder), read_events(folder)[:2]


def append(folder, numbers):
    with open(folder / "steps.jsonl", "ab") as steps, open(folder / "events.jsonl", "ab") as log:
        for step in numbers:
            log.writelines(json_line(event | {"step": step, "version": step}) for event in events)
            steps.write(
                json_line(records[step % 97 == 0] | {"step": step, "weight_version": step - 1})
            )


def size(folder):
    return sum(file.stat().st_size for file in folder.glob("*.jsonl"))


def visit(browser, folder):
    """Seconds until the verdict, and until the first screen's charts."""
    with dashboard(folder) as address, browser.new_page() as page:
        page.goto(address, wait_until="commit")
        parts = ".headline", "[data-chart=heat][data-drawn]"
        return [page.evaluate(AWAIT, part) / 1000 for part in parts]


with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
    records, events = templates(Path(scratch, "template"))
    (folder := Path(scratch, "run")).mkdir()
    append(folder, range(1, STEPS + 1))
    verdict, charts = map(
        median, zip(*(visit(browser, folder) for _ in range(ROUNDS)), strict=True)
    )
    print(f"verdict in {verdict:.2f} s, charts in {charts:.2f} s (target: 2 s)")

    began = time.perf_counter()
    for file in folder.glob("*.jsonl"):
        for line in file.read_bytes().splitlines():
            json.loads(line)
    baseline = time.perf_counter() - began

    (run := Run(folder)).update()
    before = size(folder)
    append(folder, [STEPS + 1])
    read = psutil.Process().io_counters().read_chars
    run.update()
    read = psutil.Process().io_counters().read_chars - read
    print(f"{before / 1e6:.0f} MB of records; json.loads of them alone takes {baseline:.2f} s")
    print(f"an update read {read:,} bytes, where {size(folder) - before:,} were appended")
