"""Memory estimates, in bytes. They size Ray's reservations, and the budgets on a shared GPU."""

from collections.abc import Mapping
from typing import Any

from fleet.config.schema import Train
from fleet.models.shape import PACKED_MXFP4, Shape
from fleet.types import TOKENS_PER_PASS

GIB = 1 << 30

# A Python process that has imported torch and vLLM, less what it shares with its siblings.
PROCESS = 3 * GIB // 4
# A CPU engine has no device to fill, so its KV cache is sized for this many tokens.
CPU_KV_TOKENS = 16_384

GPUS = {"B300": 288 * 10**9, "B200": 180 * 10**9, "H200": 141 * 10**9}
# The share of a GPU that is planned for. The rest is for a reload and the weight store's NCCL.
GPU_UTILIZATION = 0.92

# What a process holds on a GPU outside torch's allocator: its context, and its loaded kernels.
CUDA_CONTEXT = GIB
# What an engine adds: captured graphs, and the attention kernels' workspace.
CUDA_GRAPHS = GIB // 2

# vLLM's batch limits for an engine that is not its server, and the rows of logits that it takes
# at once to score a prompt.
BATCH_TOKENS, BATCH_SEQUENCES, SCORED_TOKENS = 2048, 128, 1024
KV_BLOCK_TOKENS = 256  # the largest block that an attention kernel asks for
ACTIVE_EXPERTS = 8  # per token, in most MoE models
PROMPT_TOKENS = 64  # of a short prompt. Longer ones come out of the trainer's share of the spare


def usable(gpu_bytes: int) -> int:
    return int(GPU_UTILIZATION * gpu_bytes)


def weights(shape: Shape) -> int:
    packed = shape.expert_parameters if shape.quantization == PACKED_MXFP4 else 0
    return 2 * (shape.parameters - packed) + packed * 17 // 32  # 16 bytes and a scale per 32


def kv_per_rank(shape: Shape, ranks: int, tokens: int) -> int:
    if shape.latent_kv:  # every rank holds all of it
        return tokens * shape.latent_kv * 2
    heads = max(1, shape.kv_heads // ranks)
    return tokens * shape.layers * heads * shape.head_dim * 2 * 2  # K and V, in BF16


def engine_processes(ranks: int) -> int:
    """The actor and vLLM's engine core, which is its own worker when there is only one."""
    return PROCESS * (2 if ranks == 1 else 2 + ranks)


def engine_on_gpu(shape: Shape, engine: Mapping[str, Any], lora_rank: int) -> int:
    """All that an engine of one rank holds, but for its KV cache."""
    tokens = engine.get("max_num_batched_tokens") or BATCH_TOKENS
    sequences = engine.get("max_num_seqs") or BATCH_SEQUENCES
    activations = tokens * _layer_activations(shape)
    # The sampler makes several FP32 copies of its logits, and scoring one beside the BF16 ones.
    logits = shape.vocabulary * max(32 * sequences, 6 * SCORED_TOKENS)
    layer = 2 * max(shape.vocabulary * shape.hidden, shape.decoder_parameters // shape.layers)
    reload = 2 * layer  # as it arrives, and converted
    held = weights(shape) + adapter(shape, lora_rank)
    return CUDA_CONTEXT + CUDA_GRAPHS + held + activations + logits + reload


def adapter(shape: Shape, rank: int) -> int:
    """A LoRA adapter on every layer. vLLM rounds its rank up, at most to a power of two."""
    attention = 4 * shape.hidden + 2 * shape.head_dim * (shape.heads + shape.kv_heads)
    dense = 3 * (shape.hidden + shape.mlp_width)
    experts = 3 * (shape.experts + shape.shared_experts) * (shape.hidden + shape.expert_width)
    sides = (
        shape.layers * attention
        + shape.dense_layers * dense
        + (shape.layers - shape.dense_layers) * experts
        + 2 * (shape.vocabulary + shape.hidden)
    )
    return 2 * sides * max(8, 1 << (rank - 1).bit_length()) if rank else 0


def trainer_activations(shape: Shape, train: Train, max_model_len: int) -> int:
    """What one forward and backward pass keeps, over replies of full length."""
    reply = min(train.max_tokens, max_model_len)
    length = min(PROMPT_TOKENS + reply, max_model_len)
    layers = (train.layers or shape.layers) * _layer_activations(shape)
    rollouts = train.micro_batch or max(1, TOKENS_PER_PASS // length)
    return rollouts * (length * layers + reply * 16 * shape.vocabulary)


def _layer_activations(shape: Shape) -> int:
    """Per token, as autograd keeps them. An engine keeps no more."""
    routed = (ACTIVE_EXPERTS + shape.shared_experts) * (shape.expert_width + shape.hidden // 2)
    return 28 * shape.hidden + 8 * (routed if shape.experts else shape.mlp_width)


def trainer_state(shape: Shape, layers: int | None) -> int:
    trained = shape.decoder_parameters * layers // shape.layers if layers else shape.parameters
    # Per trained value: a BF16 gradient, and in FP32 the master, its gradient and two moments.
    return 2 * shape.parameters + 18 * trained


def weight_store(shape: Shape) -> int:
    """On a node that has all ranks of a replica: one copy, and a tenth for what undoes a step."""
    return (4 * shape.parameters if shape.fp32 else weights(shape)) * 11 // 10
