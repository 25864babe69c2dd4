"""Whether the shipped jobs learn. They are read from configs/, so run these in a checkout."""

import time
from collections.abc import Iterator
from statistics import fmean

from fleet.bench.measure import Result, scratch
from fleet.config import load_config
from fleet.plan import make_plan
from fleet.recipes.job import run_job
from fleet.recipes.loop import Evaluation, Step

STEPS = 3


def learning(name: str, metric: str) -> Iterator[Result]:
    """On the held-out problems if it has any, and otherwise in its first and last steps."""
    progress: list[Step | Evaluation] = []
    began = time.monotonic()
    with scratch() as folder:
        config = load_config(f"configs/{name}.yaml")
        config.run_dir = str(folder)
        run_job(make_plan(config), progress.append)
    held_out = [one for one in progress if isinstance(one, Evaluation)]
    ends = (held_out[:1], held_out[-1:]) if held_out else (progress[:STEPS], progress[-STEPS:])
    first, last = (fmean(one.metrics[metric] for one in end) for end in ends)
    unit = "on the held-out problems" if held_out else f"in the last {STEPS} steps"
    target, met = ("less", last < first) if metric == "teacher_kl" else ("more", last > first)
    profile = {"seconds": time.monotonic() - began}
    yield Result(
        f"{metric} of {name}.yaml", last, unit, first, f"{target} than at first", met, profile
    )
