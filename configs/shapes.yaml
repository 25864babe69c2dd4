# GRPO on pictures: a vision model learns to name a shape. It fits two CPU cores.
model: HuggingFaceTB/SmolVLM-256M-Instruct

pools:
  rollout: {}

engine:
  max_model_len: 256
  mm_processor_kwargs:
    do_image_splitting: false  # an image is then one tile of 64 tokens, and not 17

task:
  dataset: shapes
  held_out: 6
  eval_samples: 8
  eval_every: 5

train:
  steps: 5
  prompts: 3
  samples: 8
  max_tokens: 2
  learning_rate: 2e-5
  micro_batch: 8
  layers: 30  # the language model's, and not the vision tower
