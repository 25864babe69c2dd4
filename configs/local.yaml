# GRPO on one-digit sums, with two replicas of a small model. It fits two CPU cores.
# The steps, their size and the learning rate follow from the task: see docs/configuration.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct

pools:
  rollout:
    profile: bf16
    replicas: 2

engine:
  block_size: 32  # short enough that these prompts share a cached prefix

train:
  checkpoint_every: 10
