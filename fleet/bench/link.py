"""A publish from one host to a replica on another, over a link shaped to 1 Gbit/s."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from fleet import FleetError
from fleet.bench import hosts
from fleet.bench.engines import small_fleet
from fleet.bench.measure import Result, compare, folder_of, paired, publish, scratch, step
from fleet.recipes.trainer.policy import load_model


def measure(model: str) -> Iterator[Result]:
    if obstacle := hosts.obstacle():
        raise FleetError(obstacle)
    with scratch() as folder, hosts.start_hosts([1 << 20, 16 << 30], rate="1gbit") as cluster:
        command = sys.executable, "-m", __name__, str(folder_of(model)), str(folder)
        done = cluster.run(*command, timeout=3600)
    if done.returncode:
        raise FleetError(f"the trainer's host failed: {done.stderr[-2000:]}")
    seconds = json.loads(done.stdout.splitlines()[-1])
    name = f"publish over 1 Gbit/s, {model}"
    yield compare(name, seconds.pop("delta"), "s", seconds.pop("full"), at_most=1 / 3, **seconds)


def _on_the_trainers_host(model: Path, folder: Path) -> dict[str, float]:
    with small_fleet(model, folder, "a") as fleet:
        trainer, settings = load_model(model), fleet._plan.config.weights

        def one_round() -> dict[str, float]:
            seconds: dict[str, float] = {}
            for name in ("full", "delta"):
                step(trainer)
                settings.deltas = name == "delta"  # the sender's copy, so one fleet does both
                seconds |= publish(fleet, trainer)
                seconds[name] = seconds.pop("fleet")
            return seconds

        return paired(one_round)


if __name__ == "__main__":
    print(json.dumps(_on_the_trainers_host(*map(Path, sys.argv[1:]))))
