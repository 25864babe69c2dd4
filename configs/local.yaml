# GRPO on one-digit sums, with two replicas of a small model. It fits two CPU cores.
# The limit on replies and the learning rate follow from the task: see docs/training.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct

pools:
  rollout:
    profile: bf16
    replicas: 2

engine:
  block_size: 32  # short enough that these prompts share a cached prefix

train:
  steps: 20
  prompts: 4
  samples: 8
  checkpoint_every: 10
