# Kimi K3 on one node of 8 x B300, as a fleet for a trainer of your own. It has never run:
# docs/serve-quantized-models.md says what to try first.
#   fleet check configs/kimi_k3_tp8.yaml --hardware 8xB300
model: moonshotai/Kimi-K3
device: cuda

pools:
  rollout:
    profile: kimi_k3
    replicas: 1
    tensor_parallel: 8

engine:
  trust_remote_code: true  # runs Moonshot's tokenizer code
  max_model_len: 131072

weights:
  store_dir: /var/tmp  # name a disk with 1.7 TB free, or for quick reloads leave it in memory
  bucket_mib: 1024
  verify_first: true  # with more replicas, a bad publish then costs only one

timeouts:
  start: 14400  # with the download

train: null
