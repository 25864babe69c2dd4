"""Whether reloads of released checkpoints are right: a quantized MoE's, and a vision tower's."""

from collections.abc import Iterator
from statistics import fmean, median

import torch

from fleet import Fleet, FleetError, Sampling
from fleet.bench.measure import Result, compare, folder_of, scratch, step
from fleet.engine.canary import PROMPTS, image
from fleet.models.matmul import fast_products
from fleet.models.vision import Vision
from fleet.recipes.trainer.policy import load_model
from fleet.runs.records import read_events

RELOADS = 5
TOWER_NOISE = 0.3  # of each tensor's spread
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


@torch.no_grad()
def tower() -> Iterator[Result]:
    """After a publish that changes only SmolVLM's tower, is a picture seen by the new one?"""
    torch.manual_seed(0)
    folder, options = folder_of("smolvlm"), {"do_image_splitting": False}
    engine = {"max_model_len": 256, "mm_processor_kwargs": options}
    config = {"model": folder, "pools": {"a": {}}, "engine": engine}
    parts = [{"type": "image", "image": image()}, {"type": "text", "text": "Describe it."}]
    chat, sampling = [{"role": "user", "content": parts}], Sampling(max_tokens=24, seed=0)
    old, new = load_model(folder), load_model(folder)
    for weights in new.model.vision_model.parameters():
        weights += TOWER_NOISE * weights.std() * torch.randn_like(weights)
    with scratch() as run_dir, Fleet.start(config | {"run_dir": run_dir}) as fleet:
        fleet.generate([chat], sampling)  # which fills vLLM's caches of features and of prefixes
        fleet.publish(new)
        (rollout,) = fleet.generate([chat], sampling).rollouts
    ids, start = torch.tensor(rollout.prompt_ids + rollout.token_ids), len(rollout.prompt_ids)
    pixels = Vision(folder, options).inputs(rollout.images)["pixel_values"].bfloat16()

    def gap(model: torch.nn.Module) -> float:
        with fast_products(ids.device):
            logits = model(ids[None], pixel_values=pixels).logits[0, start - 1 : -1].float()
        expected = logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0]
        return float((expected - torch.tensor(rollout.logprobs)).abs().mean())

    name = "from transformers with SmolVLM's new tower, and with its old one"
    yield compare(name, gap(new), "a token", gap(old), at_most=0.2)


def _logprobs(fleet: Fleet) -> list[float]:
    """A request at a time, since batching adds noise."""
    rollouts = (fleet.generate([prompt], GREEDY).rollouts[0] for prompt in PROMPTS[:4])
    return [logprob for rollout in rollouts for logprob in rollout.logprobs]
