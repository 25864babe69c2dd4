# Qwen3-30B-A3B on two online-NVFP4 replicas at ETP=4: each rank holds a quarter of every expert.
# It is sized for 8 GPUs of replicas and 8 B200s of trainer, and has never run.
#   fleet check configs/nvfp4_etp4.yaml --hardware 16xB200
model: Qwen/Qwen3-30B-A3B
device: cuda

pools:
  rollout:
    profile: nvfp4
    replicas: 2
    tensor_parallel: 4

engine:
  max_model_len: 4096

train:
  steps: 5
  prompts: 18
  samples: 8
  max_tokens: 1024
  learning_rate: 1e-6
  micro_batch: 4
  workers: 8
  gpus_per_worker: 1
