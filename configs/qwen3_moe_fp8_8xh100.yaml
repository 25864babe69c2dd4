# Qwen3-30B-A3B learns the game Countdown on one node of eight H100s. In FP8 a replica fits on one
# GPU, so eight of them take turns with the trainer. It needs the `gym` extra, and has never run.
#   fleet check configs/qwen3_moe_fp8_8xh100.yaml --hardware 8xH100
model: Qwen/Qwen3-30B-A3B
device: cuda
colocate: true

pools:
  rollout:
    profile: fp8
    replicas: 8

engine:
  max_model_len: 8704

task:
  dataset: reasoning-gym:countdown
  held_out: 256

train:
  steps: 200
  prompts: 32
  samples: 8
  max_tokens: 8192  # the model thinks before it answers
  workers: 8
  checkpoint_every: 50  # each takes 430 GB of disk
