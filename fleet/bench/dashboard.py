"""Opens a run of 10,000 steps and 256 replicas in a browser, then its large last step.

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

import numpy as np
import psutil
import pyarrow.parquet as pq
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from fleet import ErrorKind, FleetError, Reward, Rollout
from fleet.bench.measure import Result, compare, paired, scratch, timed
from fleet.dashboard.run import Run
from fleet.packed import Packed
from fleet.runs.records import json_line, read_events, read_steps, reward_lines
from fleet.runs.writer import RunWriter

STEPS, REPLICAS = 10_000, [f"rollout-{index}" for index in range(256)]
PROMPTS, SAMPLES, PROMPT_TOKENS, TOKENS, VOCABULARY = 1024, 8, 200, 1000, 150_000
FIGURES = {"trainer_gap": 0.012345, "peer_gap": 0.001234, "builds": 1, "conversions": 5000}
CHECKS = {
    "checks": ["digests", "conversion", "audit", "canary", "peers", "trainer"],
    "limits": {"rollout": {"peer_gap": 0.25, "trainer_gap": 0.3}},
    "used": {"peer_gap": 0.004936, "trainer_gap": 0.04115},
}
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
        _write_last_step(root / "large", folder)
        shown = paired(lambda: _visit(browser, folder), rounds=5)
        lines = (line for file in folder.glob("*.jsonl") for line in file.read_bytes().splitlines())
        parsing = timed(lambda: sum(len(json.loads(line)) for line in lines))
        name, whole = f"opening {STEPS:,} steps, beside json.loads", shown.pop("whole page")
        step = shown.pop("step")
        yield Result(name, whole, "s", parsing, "under 2 s", whole < 2, shown)
        reading = timed(lambda: pq.read_table(folder / "rollouts"))
        name = f"showing a step of {PROMPTS * SAMPLES:,} rollouts, beside reading them all"
        yield Result(name, step, "s", reading, "under 1 s", step < 1, {})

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
    """Seconds until each part of the page is shown, and from a click to a step."""
    with dashboard(folder) as address, browser.new_page() as page:
        page.goto(address, wait_until="commit")
        parts = {"verdict": ".headline", "charts": "[data-chart=heat][data-drawn]"}
        shown = {name: page.evaluate(AWAIT, selector) for name, selector in parts.items()}
        clicked = shown["whole page"] = page.evaluate(AWAIT, ".replicas .of")
        page.get_by_text("Latest step").click()
        shown["step"] = page.evaluate(AWAIT, ".rollout .earned b") - clicked
        return {name: milliseconds / 1000 for name, milliseconds in shown.items()}


def _write_last_step(scratch: Path, run: Path) -> None:
    """Random tokens, in a random order of ending, so that a page lies in all of its files."""
    writer, random = RunWriter(scratch, "model: m"), np.random.default_rng(0)
    writer.step = STEPS - 1
    writer.end_step({}, published=True)
    prompts, logprobs = random.integers(VOCABULARY, size=(PROMPTS, PROMPT_TOKENS)), [-0.5] * TOKENS
    for place in random.permutation(PROMPTS * SAMPLES).tolist():
        (prompt, sample), ids = divmod(place, SAMPLES), random.integers(VOCABULARY, size=TOKENS)
        rollout = Rollout(
            prompt_ids=prompts[prompt].tolist(),
            token_ids=ids.tolist(),
            logprobs=logprobs,
            text=" ".join(f"{token % 4096:x}" for token in ids.tolist()),
            weight_versions=[STEPS - 1] * TOKENS,
            replica=REPLICAS[place % len(REPLICAS)],
        )
        origin = {"call": 0, "prompt_index": prompt, "sample_index": sample, "seed": 0}
        stored = writer.add(Packed.of(rollout), tag="train", label="", images=(), **origin)
        reward = Reward(sample % 2, parts={"math": sample % 2, "format": 1}, advantage=0.5)
        writer.log_rewards(reward_lines([stored.unpack()], [reward]))
        if not place % 512:
            writer.save()
    writer.close()
    for name in "rollouts", "rewards":
        (scratch / name).rename(run / name)
    words = WordLevel({f"{token:x}": token for token in range(VOCABULARY)})
    Tokenizer(words).save(str(run / "tokenizer.json"))


def _templates(folder: Path) -> tuple[list[Any], list[Any]]:
    """A sound step and one with errors, and the events of each."""
    writer = RunWriter(folder, "model: m")
    writer.replicas = set(REPLICAS)
    for failing in (None, "rollout-17"):
        for name in REPLICAS * SAMPLES:
            error = ErrorKind.NON_FINITE if name == failing else None
            rollout = Rollout(prompt_ids=[1], token_ids=[2] * 500, replica=name, error=error)
            writer.add(
                Packed.of(rollout), tag="train", call=0, prompt_index=0, sample_index=0, seed=0
            )
            writer.busy(0.001, name)
        writer.log({"reward_mean": 0.5, "mismatch_kl": 0.002, "grad_norm": 1.5})
        writer.event("verified", version=1, **CHECKS, replicas=dict.fromkeys(REPLICAS, FIGURES))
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
