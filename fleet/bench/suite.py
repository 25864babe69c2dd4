"""The benchmarks, by name. Each imports what it needs when it runs."""

import json
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from fleet.bench.measure import Result
from fleet.errors import ConfigError, FleetError, describe, suggest
from fleet.recipes.algorithm import ALGORITHMS

DEFAULT = {
    "simulated": ("simulated", "measure"),
    "throughput": ("load", "throughput"),
    "simulation": ("simulation", "measure"),
    "checksum": ("sync", "checksum"),
    "sender": ("sync", "sender"),
    "shards": ("sync", "shards"),
    "planted": ("faults", "measure"),
    "on-paper": ("estimates", "measure"),
    "smollm2": ("engines", "measure", "smollm2"),
    "granite": ("engines", "measure", "granite"),
    "link-smollm2": ("link", "measure", "smollm2"),
    "link-granite": ("link", "measure", "granite"),
    "deltas": ("engines", "bytes_sent"),
    "learning": ("recipes", "learning", "max_staleness=1"),
}
BENCHMARKS = DEFAULT | {  # these measure one optional part, and run only when they are named
    "nvfp4-replica": ("engines", "nvfp4_replica"),
    "fp8-reloads": ("reloads", "measure", "fp8"),
    "http": ("http", "measure"),
    "tower": ("reloads", "tower"),
    "memory": ("load", "memory"),
    "trainer-memory": ("recipes", "trainer_memory"),
    **{
        name: ("recipes", "learning", f"train.algorithm={name}", "train.updates=4")
        for name, algorithm in ALGORITHMS.items()
        if not algorithm.has_teacher
    },
    "lora": ("recipes", "adapter"),
    "judge": ("jobs", "learning", "judge", "reward_mean"),
    "distill": ("jobs", "learning", "distill", "teacher_kl"),
    "shapes": ("jobs", "learning", "shapes", "reward_mean"),
    "families": ("families", "measure"),
    "gpu": ("gpu", "measure"),
    "codecs": ("weights", "codecs"),
    "k3-manifest": ("weights", "k3_manifest"),
    "dashboard": ("dashboard", "measure"),
}


def run(name: str) -> Iterator[Result]:
    module, function, *arguments = BENCHMARKS[name.partition("=")[0]]
    arguments += name.partition("=")[2].split(",") if "=" in name else []
    yield from getattr(import_module(f"fleet.bench.{module}"), function)(*arguments)


def run_benchmarks(names: list[str], file: Path | None) -> None:
    """A missed target is a result. A benchmark that cannot run fails the command, at its end."""
    for name in names:
        if name not in BENCHMARKS and not name.startswith("families="):
            known = ", ".join(BENCHMARKS)
            raise ConfigError(f"{name} is not one of {known}.{suggest(name, BENCHMARKS)}")
    results: list[Result] = []
    failed = []
    _save(results, file)  # a file that cannot be written must not cost an hour
    for name in names or DEFAULT:
        try:
            for result in run(name):
                print(result, flush=True)
                results.append(result)
                _save(results, file)
        except FleetError as error:
            print(f"{name}: {describe(error)}", file=sys.stderr)
            failed.append(name)
    if failed:
        raise FleetError(f"could not run: {', '.join(failed)}")


def _save(results: list[Result], file: Path | None) -> None:
    if file:
        file.write_text(json.dumps([result._asdict() for result in results], indent=2) + "\n")
