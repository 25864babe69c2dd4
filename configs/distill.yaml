# On-policy distillation of a small model from a larger one, with no reward. It fits two CPU cores.
# Run it from the top of the repository. See docs/judges-and-teachers.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct

pools:
  rollout: {}
  teacher:
    model: HuggingFaceTB/SmolLM2-360M-Instruct

engine:
  max_model_len: 256
  block_size: 32  # short enough that these prompts share a cached prefix

task:
  dataset: jobs/sights.jsonl
  held_out: 8
  eval_samples: 6
  eval_every: 12

train:
  algorithm: distill
  steps: 12
  prompts: 2
  samples: 8
  max_tokens: 16
  learning_rate: 3e-5
  schedule: linear
  micro_batch: 8
