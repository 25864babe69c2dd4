# GRPO on a judge's verdicts: the model learns to go on with an animal. It fits two CPU cores.
# Run it from the top of the repository. See docs/judges-and-teachers.md.
model: HuggingFaceTB/SmolLM2-135M-Instruct

pools:
  rollout: {}
  judge:
    model: HuggingFaceTB/SmolLM2-360M-Instruct

engine:
  max_model_len: 256
  block_size: 32  # short enough that these prompts share a cached prefix

task:
  dataset: jobs/sights.jsonl
  reward: jobs/judge.py:is_animal

train:
  steps: 10
  prompts: 4
  samples: 8
  max_tokens: 1  # the next word of a list. So small a judge cannot grade a sentence
  learning_rate: 2e-5
  micro_batch: 8
