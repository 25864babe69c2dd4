# GRPO on pictures: a vision model learns to name the color of a shape. It fits two CPU cores.
model: HuggingFaceTB/SmolVLM-256M-Instruct

pools:
  rollout: {}

engine:
  max_model_len: 256
  mm_processor_kwargs:  # one tile of 256 pixels. By default an image is 17 tiles of 512
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

task:
  dataset: shapes
  held_out: 12
  eval_samples: 4
  eval_every: 10

train:
  steps: 10
  prompts: 4
  samples: 8
  max_tokens: 2
  learning_rate: 2e-5
  micro_batch: 8
  layers: 30  # the language model's, and not the vision tower
