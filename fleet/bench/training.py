"""The default job: how much a step sends, and whether it still learns when it runs ahead."""

from collections.abc import Iterator
from statistics import fmean, median
from tempfile import TemporaryDirectory

from fleet.bench.results import Result, compare
from fleet.config import DEFAULT_CONFIG, load_config
from fleet.plan import make_plan
from fleet.recipes.job import run_job
from fleet.recipes.loop import Step

LEAST_GAIN = 0.15


def bytes_sent() -> Iterator[Result]:
    full, *deltas = (step.report.bytes / 1e6 for step in _run("train.steps=10"))
    yield compare("sent per step", median(deltas), "MB", full, at_most=0.05, most=max(deltas))


def learning_ahead() -> Iterator[Result]:
    rewards = [step.metrics["reward_mean"] for step in _run("max_staleness=1")]
    first, last = fmean(rewards[:5]), fmean(rewards[-5:])
    target, met = f"at least {LEAST_GAIN} more", last - first >= LEAST_GAIN
    yield Result("reward, asynchronous: last five steps", last, "reward", first, target, met, {})


def _run(override: str) -> list[Step]:
    steps: list[object] = []
    with TemporaryDirectory(prefix="fleet-bench-") as scratch:
        config = load_config(DEFAULT_CONFIG, [override])
        config.run_dir = scratch
        run_job(make_plan(config), steps.append)
    return [step for step in steps if isinstance(step, Step)]
