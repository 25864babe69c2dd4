"""An RL loop of your own, to copy and edit. This one teaches the model to keep its answers short.

ray job submit --working-dir . -- python jobs/own_trainer.py configs/local.yaml [key=value ...]
"""

import sys
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM

from fleet import Fleet, Sampling

STEPS = 5
PROMPT = [{"role": "user", "content": "What is the sea?"}]

with Fleet.start(sys.argv[1], overrides=sys.argv[2:]) as fleet:
    print(f"to watch: fleet dashboard {fleet.run_dir}")
    model = AutoModelForCausalLM.from_pretrained(fleet.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    for _ in range(STEPS):
        batch = fleet.generate([PROMPT], Sampling(n=8, max_tokens=32))
        rollouts = [rollout for rollout in batch.rollouts if rollout.error is None]
        baseline = fmean(len(rollout.text) for rollout in rollouts)
        with fleet.trainer_turn():  # under `colocate: true`, the replicas sleep meanwhile
            for rollout in rollouts:
                ids = torch.tensor([rollout.prompt_ids + rollout.token_ids])
                labels = torch.tensor([[-100] * len(rollout.prompt_ids) + rollout.token_ids])
                advantage = (baseline - len(rollout.text)) / len(rollouts)
                (advantage * model(ids, labels=labels).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        fleet.log({"characters": baseline})
        print(f"version {fleet.publish(model).version}: {baseline:.0f} characters")
