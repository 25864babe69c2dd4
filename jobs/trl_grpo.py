"""TRL's GRPOTrainer, on a fleet. It teaches the model to keep its answers short.

ray job submit --working-dir . -- python jobs/trl_grpo.py configs/local.yaml [key=value ...]
"""

import sys

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from fleet import Fleet, attach_trl

PROMPTS = [[{"role": "user", "content": f"What is {thing}?"}] for thing in ("a sea", "a star")]


def brevity(completions, **_):
    return [-len(completion[0]["content"]) for completion in completions]


with Fleet.start(sys.argv[1], overrides=sys.argv[2:]) as fleet:
    settings = GRPOConfig(
        fleet.run_dir / "trl",
        max_steps=3,
        max_completion_length=32,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
    )
    trainer = GRPOTrainer(fleet.model, brevity, settings, Dataset.from_dict({"prompt": PROMPTS}))
    attach_trl(trainer, fleet)
    trainer.train()
