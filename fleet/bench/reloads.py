"""A real MoE under a quantized profile: do five reloads lead back to its cold start?"""

from collections.abc import Iterator
from statistics import fmean, median

import torch

from fleet import Fleet, FleetError, Sampling
from fleet.bench.measure import Result, folder_of, scratch, step
from fleet.engine.canary import PROMPTS
from fleet.recipes.trainer.policy import load_model
from fleet.runs.records import read_events

RELOADS = 5
GREEDY = Sampling(temperature=0, max_tokens=8, ignore_eos=True)


def measure(profile: str) -> Iterator[Result]:
    """Each reload but the last is of a trainer's next step, and the last is of the checkpoint."""
    torch.manual_seed(0)
    folder, pools = folder_of("granite"), {"a": {"profile": profile}}
    engine = {"max_model_len": 64, "kv_cache_memory_bytes": 1 << 25}
    config = {"model": folder, "pools": pools, "engine": engine}
    with scratch() as run_dir, Fleet.start(config | {"run_dir": run_dir}) as fleet:
        trainer, loads, seen = load_model(folder), [], [_logprobs(fleet)]
        for left in reversed(range(RELOADS)):
            step(trainer)
            loads.append(fleet.publish(trainer if left else folder).seconds["load"])
            seen.append(_logprobs(fleet))
        verified = (e["replicas"]["a-0"] for e in read_events(run_dir) if e["event"] == "verified")
        gap = max(one.get("trainer_gap") or 0 for one in verified)
    *between, last = (fmean(abs(a - b) for a, b in zip(one, seen[0], strict=True)) for one in seen)
    if not all(between[1:]):
        raise FleetError("a step did not change the replica's logprobs")
    name = f"from the cold start after {RELOADS} reloads, granite under {profile}"
    figures = {"trainer_gap": gap, "load_seconds": median(loads)}
    yield Result(name, last, "a token", min(between[1:]), "0", last == 0, figures)


def _logprobs(fleet: Fleet) -> list[float]:
    """A request at a time, since batching adds noise."""
    rollouts = (fleet.generate([prompt], GREEDY).rollouts[0] for prompt in PROMPTS[:4])
    return [logprob for rollout in rollouts for logprob in rollout.logprobs]
