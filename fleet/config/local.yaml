# GRPO on one-digit sums, with two replicas of a small model. It fits two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct

pools:
  rollout:
    profile: bf16
    replicas: 2

engine:
  max_model_len: 512
  block_size: 32  # short enough that these prompts share a cached prefix

train:
  steps: 20
  prompts: 4
  samples: 8
  max_tokens: 12
  learning_rate: 1e-5
  checkpoint_every: 10
