"""Paired timing: each round runs every contender, so that noise falls on all alike."""

import time
from statistics import median


def medians(rounds, **contenders):
    """Each contender's median seconds, after one round that warms up."""
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            began = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - began)
    return {name: median(times[1:]) for name, times in seconds.items()}


def report(what, ratio, *, at_least=0.0, at_most=float("inf")):
    target = f"at least {at_least:g}x" if at_least else f"at most {at_most:g}x"
    verdict = "met" if at_least <= ratio <= at_most else "MISSED"
    print(f"{what}: {ratio:.2f}x (target {target}: {verdict})")
