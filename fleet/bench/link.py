"""A publish from one host to a replica on another, over a link shaped to 1 Gbit/s."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from fleet import Fleet, FleetError
from fleet.bench import hosts
from fleet.bench.measure import Result, compare, folder_of, paired, publish, step
from fleet.recipes.trainer.policy import load_model


def measure(model: str) -> Iterator[Result]:
    if obstacle := hosts.obstacle():
        raise FleetError(obstacle)
    folder = str(folder_of(model))
    with (
        TemporaryDirectory(prefix="fleet-bench-") as scratch,
        hosts.start_hosts([1 << 20, 16 << 30], rate="1gbit") as cluster,
    ):
        done = cluster.run(sys.executable, "-m", __name__, folder, scratch, timeout=3600)
    if done.returncode:
        raise FleetError(f"the trainer's host failed: {done.stderr[-2000:]}")
    seconds = json.loads(done.stdout.splitlines()[-1])
    name = f"publish over 1 Gbit/s, {model}"
    yield compare(name, seconds.pop("delta"), "s", seconds.pop("full"), at_most=1 / 3, **seconds)


def _on_the_trainers_host(folder: str, scratch: str) -> dict[str, float]:
    config = {
        "model": folder,
        "run_dir": Path(scratch, "run"),
        "pools": {"a": {}},
        "engine": {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 27},
        "weights": {"store_dir": scratch},
    }
    with Fleet.start(config) as fleet:
        trainer, settings = load_model(Path(folder)), fleet._plan.config.weights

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
    print(json.dumps(_on_the_trainers_host(*sys.argv[1:])))
