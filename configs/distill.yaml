# On-policy distillation of a small model from a larger one. It fits two CPU cores.
# The task's reward is reported, and not trained on. See docs/judges-and-teachers.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct

pools:
  rollout: {}
  teacher:
    model: HuggingFaceTB/SmolLM2-360M-Instruct

engine:
  max_model_len: 256
  block_size: 32  # short enough that these prompts share a cached prefix

task:
  dataset: sums
  held_out: 24
  eval_every: 12

train:
  algorithm: distill
  steps: 12
  prompts: 8
  samples: 1
  max_tokens: 12
  learning_rate: 1e-5
