# Qwen3-1.7B learns GSM8K's word problems on one H100, which its replica and its trainer share.
# It has never run.
#   fleet check configs/qwen3_1xh100.yaml --hardware 1xH100
model: Qwen/Qwen3-1.7B
device: cuda

pools:
  rollout:
    replicas: 1

engine:
  max_model_len: 2560
  kv_cache_memory_bytes: 17179869184  # 16 GiB, which is most of what the trainer leaves

task:
  dataset: openai/gsm8k
  options: {name: main}
  prompt_column: question
  system: Put your final answer in \boxed{}.
  reward: math
  held_out: 256

train:
  steps: 200
  prompts: 16
  samples: 8
  max_tokens: 2048  # the model thinks before it answers
  checkpoint_every: 20
