# A real MoE on two online-NVFP4 replicas at ETP=4, within 24 GiB and without a GPU.
model: ibm-granite/granite-3.1-1b-a400m-instruct
device: cpu

pools:
  rollout:
    profile: nvfp4
    replicas: 2
    tensor_parallel: 4

engine:
  max_model_len: 256
  kv_cache_memory_bytes: 33554432  # per rank

weights:
  store_dir: /var/tmp  # the store would take 2.7 GiB of memory

train:
  steps: 5
  prompts: 4
  samples: 8
  micro_batch: 8
  layers: 1
