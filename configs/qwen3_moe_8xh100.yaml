# Qwen3-30B-A3B learns the game Countdown on one node of eight H100s, on which four replicas and a
# sharded trainer take turns. It needs the `gym` extra, and has never run.
#   fleet check configs/qwen3_moe_8xh100.yaml --hardware 8xH100
model: Qwen/Qwen3-30B-A3B
device: cuda
colocate: true

pools:
  rollout:
    replicas: 4
    tensor_parallel: 2

engine:
  max_model_len: 4608

task:
  dataset: reasoning-gym:countdown
  held_out: 256

train:
  steps: 200
  prompts: 32
  samples: 8
  max_tokens: 4096  # the model thinks before it answers
  workers: 8
  layers: 16  # of 48. Training them all would take 121 GiB of each GPU
  checkpoint_every: 20
