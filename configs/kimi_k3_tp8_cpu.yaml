# A rehearsal of Kimi K3 on a CPU: its miniature, on eight real vLLM workers. Nothing is downloaded.
model: kimi-k3-miniature
device: cpu

pools:
  rollout:
    profile: kimi_k3
    replicas: 1
    tensor_parallel: 8

engine:
  max_model_len: 256

train:
  steps: 5
  prompts: 5
  samples: 8
  learning_rate: 1e-3
