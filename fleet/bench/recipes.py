"""The built-in trainer: whether each recipe learns the default task, and its memory."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import torch

from fleet import Rollout
from fleet.bench.measure import Result, folder_of, scratch, timed, trim_heap, watching_memory
from fleet.config import DEFAULT_CONFIG, Train, load_config
from fleet.plan import make_plan
from fleet.plan.memory import GIB
from fleet.recipes.algorithm import Example
from fleet.recipes.job import run_job
from fleet.recipes.loop import Step
from fleet.recipes.trainer.policy import Policy, load_model

LEAST_GAIN, MOST_PERCENT = 0.15, 5
ROLLOUTS, PROMPT_TOKENS, TOKENS, MOST_GIB = 32, 64, 2000, 4


def learning(*overrides: str) -> Iterator[Result]:
    yield _gain(default_job(*overrides), overrides)


def adapter() -> Iterator[Result]:
    """What the default job learns with LoRA, and the largest of its publishes."""
    steps = default_job(override := "lora.rank=16")
    yield _gain(steps, [override])
    whole = sum(file.stat().st_size for file in folder_of("smollm2").glob("*.safetensors"))
    sent = max(step.report.bytes for step in steps)
    share, target = 100 * sent / whole, f"under {MOST_PERCENT}%"
    name, profile = f"sent in a step with {override}", {"bytes": float(sent)}
    yield Result(name, share, "% of the model", 100, target, share < MOST_PERCENT, profile)


def _gain(job: list[Step], overrides: Sequence[str]) -> Result:
    steps = [step.metrics for step in job]
    first, last = (fmean(m["reward_mean"] for m in five) for five in (steps[:5], steps[-5:]))
    shown = "clipped_fraction", "no_signal_fraction", "entropy"
    profile = {name: fmean(m[name] for m in steps if name in m) for name in shown}
    name, target = f"reward with {' '.join(overrides)}", f"at least {LEAST_GAIN} more"
    return Result(
        name, last, "in the last five steps", first, target, last - first >= LEAST_GAIN, profile
    )


def trainer_memory() -> Iterator[Result]:
    """One step with default settings. The tokens are random, which changes no tensor's size."""
    model = load_model(folder_of("smollm2"))
    drawn = torch.randint(model.config.vocab_size, [ROLLOUTS, PROMPT_TOKENS + TOKENS]).tolist()
    rollouts = [
        Rollout(
            prompt_ids=ids[:PROMPT_TOKENS], token_ids=ids[PROMPT_TOKENS:], logprobs=[-12.0] * TOKENS
        )
        for ids in drawn
    ]
    examples = [Example(rollout, (-1) ** index) for index, rollout in enumerate(rollouts)]
    policy = Policy(model, Train(), "cpu")
    trim_heap()
    with watching_memory() as peak:
        seconds = timed(lambda: policy.update(examples, 1))
    name, grown = f"an update on {ROLLOUTS} rollouts of {TOKENS:,} tokens", peak[0] / GIB
    unit, target = "GiB beyond the weights and the optimizer", f"under {MOST_GIB} GiB"
    yield Result(name, grown, unit, 0, target, grown < MOST_GIB, {"seconds": seconds})


def default_job(*overrides: str) -> list[Step]:
    steps: list[object] = []
    with scratch() as folder:
        config = load_config(DEFAULT_CONFIG, overrides)
        config.run_dir = str(folder)
        run_job(make_plan(config), steps.append)
    return [step for step in steps if isinstance(step, Step)]
