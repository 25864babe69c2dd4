"""Real engines on one node: generating, and reloading with every check on."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
import torch

from fleet import Fleet, Rollout, Sampling
from fleet.bench import bare
from fleet.bench.models import folder_of, publish, step
from fleet.bench.results import Result, compare, paired, timed
from fleet.cluster.hardware import actor_name
from fleet.recipes.trainer.policy import load_model

SECONDS = 1800
PROMPTS, SAMPLES, PROMPT_TOKENS, TOKENS = 4, 8, 32, 24


def measure(model: str) -> Iterator[Result]:
    """Each pool is one replica, so that requests can name it."""
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # the baseline is sent to the workers
    torch.manual_seed(0)
    with TemporaryDirectory(prefix="fleet-bench-") as scratch:
        config = {
            "model": folder_of(model),
            "run_dir": Path(scratch, "run"),
            "pools": {"a": {}, "b": {}},
            "engine": {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 27},
            "weights": {"store_dir": scratch},  # on the disk that the baseline saves to
        }
        with Fleet.start(config) as fleet:
            trainer = load_model(folder_of(model))
            if model == "smollm2":
                yield _generation(fleet)
            yield _publish(fleet, trainer, model, Path(scratch, "saved"))
            if model == "granite":
                fleet.scale(0, pool="b")
                yield _pause(fleet, trainer, model)


def _generation(fleet: Fleet) -> Result:
    sampling = Sampling(n=SAMPLES, max_tokens=TOKENS, ignore_eos=True)
    tokens = PROMPTS * SAMPLES * TOKENS

    def prompts() -> Any:
        return torch.randint(100, 20_000, [PROMPTS, PROMPT_TOKENS]).tolist()

    def one_round() -> dict[str, float]:
        got: list[Rollout] = []
        ours = timed(lambda: got.extend(fleet.generate(prompts(), sampling, pool="a").rollouts))
        (theirs,) = _bare(fleet, "a", bare.generate, prompts(), SAMPLES, TOKENS)
        return {
            "fleet": sum(len(r.token_ids) for r in got if not r.error) / ours,
            "bare": tokens / theirs,
        }

    speeds = paired(one_round, rounds=31)  # on a shared host, one round varies by 15%
    return compare("rollouts, smollm2", speeds["fleet"], "tokens/s", speeds["bare"], at_least=0.95)


def _publish(fleet: Fleet, trainer: Any, model: str, saved: Path) -> Result:
    def one_round() -> dict[str, float]:
        step(trainer)
        saving = timed(lambda: trainer.save_pretrained(saved))
        reloads = _unchecked(fleet, "ab", saved, keep=False)
        theirs = {name: saving + seconds for name, seconds in reloads.items()}
        return {**publish(fleet, trainer), **theirs, "bare_saving": saving}

    fleet.publish(trainer)  # the first is always a full sync
    seconds = paired(one_round)
    name = f"publish to two replicas, {model}"
    return compare(name, seconds.pop("fleet"), "s", seconds.pop("bare"), at_most=1.0, **seconds)


def _pause(fleet: Fleet, trainer: Any, model: str) -> Result:
    def one_round() -> dict[str, float]:
        step(trainer)
        theirs = _unchecked(fleet, "a", folder_of(model), keep=True)
        stages = fleet.publish(trainer).seconds
        del stages["stage"]  # admission is open meanwhile
        return {"fleet": sum(stages.values()), **stages, **theirs}

    seconds = paired(one_round)
    name = f"admission closed, {model}"
    return compare(name, seconds.pop("fleet"), "s", seconds.pop("bare"), at_most=1.5, **seconds)


def _unchecked(fleet: Fleet, pools: str, folder: Path, *, keep: bool) -> dict[str, float]:
    """The seconds of vLLM's own reload, and of one that reuses memory as the fleet's does."""
    return {
        name: timed(partial(_bare, fleet, pools, bare.reload, folder, keep, recycle))
        for name, recycle in (("bare", False), ("bare_recycling", True))
    }


def _bare(fleet: Fleet, pools: str, *call: Any) -> Any:
    actors = (ray.get_actor(actor_name(fleet.run_dir, f"{pool}-0", 0)) for pool in pools)
    return ray.get([actor.bypass.remote(*call) for actor in actors], timeout=SECONDS)
