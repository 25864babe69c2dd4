"""TRL's GRPOTrainer, on a fleet. It teaches the model to keep its answers short.

ray job submit --working-dir . -- python jobs/trl_grpo.py configs/local.yaml [key=value ...]
"""

import os
import sys

import ray

from fleet import Fleet

PROMPTS = [[{"role": "user", "content": f"What is {thing}?"}] for thing in ("a sea", "a star")]


def brevity(completions, **_):
    return [-len(completion[0]["content"]) for completion in completions]


@ray.remote(max_retries=0)
def train(fleet):
    """A Ray task sees only its own GPU. This script would take the first, which is a replica's."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from fleet import attach_trl

    on_gpu = bool(os.environ.get("CUDA_VISIBLE_DEVICES"))  # also set for a colocated GPU
    settings = GRPOConfig(
        fleet.run_dir / "trl",
        max_steps=3,
        max_completion_length=32,
        use_cpu=not on_gpu,
        bf16=on_gpu,
    )
    trainer = GRPOTrainer(fleet.model, brevity, settings, Dataset.from_dict({"prompt": PROMPTS}))
    attach_trl(trainer, fleet)
    return trainer.train().metrics


with Fleet.start(sys.argv[1], overrides=sys.argv[2:]) as fleet:
    print(f"to watch: fleet dashboard {fleet.run_dir}")
    print(ray.get(train.options(**fleet.reserve_trainer()).remote(fleet)))
