model: model
pools:
  rollout:
    profile: bf16
    replicas: 2
    tensor_parallel: 1
    span_nodes: false
    engine: {}
    waive_deferral: false
    canary_slack: 1.0
run_dir: /example/run
resume: false
seed: 0
device: auto
engine:
  max_model_len: 512
  block_size: 32
guards: enforce
max_staleness: 0
weights:
  transport: auto
  deltas: true
  bucket_mib: 64
  store_dir: null
  verify_first: false
  rolling: false
recovery:
  max_restarts: 3
  min_replicas: 1
  max_non_finite: 8
timeouts:
  placement: 120.0
  start: 1800.0
  rollout: 1800.0
  reload: 120.0
  heartbeat: 300.0
  train: 3600.0
  reward: 60.0
dashboard:
  port: 8300
  sinks: []
serve:
  weights_root: null
  pool: null
task:
  dataset: problems.jsonl
  options: {}
  prompt_column: prompt
  answer_column: answer
  system: null
  chat: true
  reward: reward:score
  held_out: 2
  eval_every: 10
  tools: []
  max_turns: 8
  workers: 4
train:
  steps: 3
  prompts: 2
  samples: 4
  max_tokens: 6
  temperature: 1.0
  learning_rate: 0.001
  importance_cap: 2.0
  layers: null
  micro_batch: 16
  checkpoint_every: 10
  keep_checkpoints: 1
  pool: null
  workers: 1
  gpus_per_worker: null
