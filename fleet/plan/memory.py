"""Memory estimates, in bytes. They size Ray's reservations, and the budgets on a shared GPU."""

from collections.abc import Mapping
from typing import Any

from fleet.config.schema import Lora, Train
from fleet.models.shape import Shape
from fleet.types import KEPT_ACTIVATIONS, LOGIT_ROWS

GIB = 1 << 30

# A Python process that has imported torch and vLLM, less what it shares with its siblings.
PROCESS = 3 * GIB // 4
# A CPU engine has no device to fill, so its KV cache is sized for this many tokens.
CPU_KV_TOKENS = 16_384

# The share of a GPU that is planned for. The rest is for a reload and the weight store's NCCL.
GPU_UTILIZATION = 0.92

# What a process holds on a GPU outside torch's allocator: its context, and its loaded kernels.
CUDA_CONTEXT = GIB
# What an engine adds: captured graphs, and the attention kernels' workspace.
CUDA_GRAPHS = GIB // 2
# What a rank adds if it has peers.
NCCL_BUFFERS = GIB

# vLLM's batch limits for an engine that is not its server, and the rows of logits that it takes
# at once to score a prompt.
BATCH_TOKENS, BATCH_SEQUENCES, SCORED_TOKENS = 2048, 128, 1024
KV_BLOCK_TOKENS = 256  # the largest block that an attention kernel asks for
ACTIVE_EXPERTS = 8  # per token, in most MoE models
BUCKETS = 3  # of a publish: two in flight, and one being made
CANARY_TOKENS = 256  # at most, over all its prompts
PROMPT_TOKENS = 64  # of a short prompt. Longer ones come out of the trainer's share of the spare


def gib(nbytes: float) -> str:
    return f"{nbytes / GIB:,.1f} GiB"


def usable(gpu_bytes: int) -> int:
    return int(GPU_UTILIZATION * gpu_bytes)


def weights(shape: Shape, expert_scale: float = 1, dense_scale: float = 1) -> int:
    """As the checkpoint has them, unless kernels pad or quantize the layers by those scales."""
    bits, experts = shape.weight_bits, shape.expert_parameters
    each = bits / 8 + (bits < 8) / 32  # with a byte of scale for 32 values
    dense_each = 2 if experts else each  # many formats quantize only an MoE's experts
    embeddings = shape.parameters - shape.decoder_parameters
    dense = shape.decoder_parameters - experts
    return int(2 * embeddings + dense * dense_each * dense_scale + experts * each * expert_scale)


def kv_per_rank(shape: Shape, ranks: int, tokens: int) -> int:
    if shape.latent_kv:  # every rank holds all of it
        return tokens * shape.latent_kv * 2
    heads = max(1, shape.kv_heads // ranks)
    return tokens * shape.layers * heads * shape.head_dim * 2 * 2  # K and V, in BF16


def kv_on_gpu(shape: Shape, engine: Mapping[str, Any], ranks: int, tokens: int) -> int:
    fp8 = str(engine.get("kv_cache_dtype")).startswith("fp8")
    return kv_per_rank(shape, ranks, tokens) // (2 if fp8 else 1)


def engine_processes(ranks: int) -> int:
    """The actor and vLLM's engine core, which is its own worker when there is only one."""
    return PROCESS * (2 if ranks == 1 else 2 + ranks)


def engine_on_gpu(shape: Shape, engine: Mapping[str, Any], held: int, ranks: int) -> int:
    """All that each rank needs beside its KV cache, if the ranks' weights are `held` in all."""
    tokens = engine.get("max_num_batched_tokens") or BATCH_TOKENS
    sequences = engine.get("max_num_seqs") or BATCH_SEQUENCES
    activations = tokens * _layer_activations(shape)
    # The sampler makes several FP32 copies of its logits, and scoring one beside the BF16 ones.
    logits = shape.vocabulary * max(32 * sequences, 6 * SCORED_TOKENS)
    reload = 2 * _largest_layer(shape)  # as it arrives, and converted
    return engine_asleep(ranks) + (held + reload) // ranks + activations + logits


def engine_asleep(ranks: int) -> int:
    """What each rank keeps when it has dropped its weights and its KV cache."""
    return context(ranks) + CUDA_GRAPHS


def context(ranks: int) -> int:
    """What each rank holds before it allocates. vLLM's `gpu_memory_utilization` excludes it."""
    return CUDA_CONTEXT + (NCCL_BUFFERS if ranks > 1 else 0)


def _largest_layer(shape: Shape) -> int:
    decoder = weights(shape) - 2 * (shape.parameters - shape.decoder_parameters)
    return max(2 * shape.vocabulary * shape.hidden, decoder // shape.layers)


def adapter(shape: Shape, rank: int) -> int:
    """A LoRA adapter on every layer. vLLM rounds its rank up, at most to a power of two."""
    sides = _sides(shape, shape.experts) + 2 * (shape.vocabulary + shape.hidden)
    return 2 * sides * max(8, 1 << (rank - 1).bit_length()) if rank else 0


def _sides(shape: Shape, routed: int) -> int:
    """Rows and columns, summed over the decoder's matrices, with so many `routed` experts."""
    attention = 4 * shape.hidden + 2 * shape.head_dim * (shape.heads + shape.kv_heads)
    dense = 3 * (shape.hidden + shape.mlp_width)
    experts = 3 * (routed + shape.shared_experts) * (shape.hidden + shape.expert_width)
    sparse_layers = shape.layers - shape.dense_layers
    return shape.layers * attention + shape.dense_layers * dense + sparse_layers * experts


def trainer_activations(shape: Shape, train: Train, max_model_len: int) -> int:
    """What one forward and backward pass keeps, over replies of full length."""
    reply = min(train.max_tokens, max_model_len)
    length = min(PROMPT_TOKENS + reply, max_model_len)
    fitting = max(1, train.pass_tokens // length)
    rollouts = min(fitting, train.micro_batch or fitting, train.prompts * train.samples)
    tokens, layers = rollouts * length, train.layers or shape.layers
    kept = min(tokens, KEPT_ACTIVATIONS // (shape.layers * shape.hidden)) * layers
    # Each layer's input, and for the one being recomputed, its activations and their gradients.
    recomputed = tokens * (2 * shape.hidden * layers + 2 * _layer_activations(shape))
    logits = min(rollouts * reply, LOGIT_ROWS) * 16 * shape.vocabulary
    return max(kept * _layer_activations(shape), recomputed) + logits


def _layer_activations(shape: Shape) -> int:
    """Per token, as autograd keeps them. An engine keeps no more."""
    routed = (ACTIVE_EXPERTS + shape.shared_experts) * (shape.expert_width + shape.hidden // 2)
    return 28 * shape.hidden + 8 * (routed if shape.experts else shape.mlp_width)


def trainer_state(shape: Shape, layers: int | None, lora: Lora | None = None) -> int:
    # Per trained value: a BF16 gradient, and in FP32 the master, its gradient and two moments.
    return 2 * shape.parameters + 18 * _trained(shape, layers, lora)


def trainer_loading(shape: Shape) -> int:
    """Each worker's host memory until it shards: transformers copies the experts to fuse them."""
    return 2 * shape.expert_parameters


def trainer_beside_state(
    shape: Shape, train: Train, max_model_len: int, lora: Lora | None = None
) -> int:
    """All that each worker holds in an update, but for its share of the state."""
    # A layer's whole gradient, in BF16 and again in FP32, before it is scattered.
    gradient = 3 * min(_largest_layer(shape), 2 * _trained(shape, None, lora))
    sharding = _gathered(shape) + gradient if train.workers > 1 else 0
    return context(train.workers) + sharding + trainer_activations(shape, train, max_model_len)


def trainer_at_rest(shape: Shape, workers: int, bucket: int) -> int:
    """What a colocated worker keeps on its GPU outside its turn: its weights, and a publish."""
    layers = _gathered(shape) if workers > 1 else _largest_layer(shape)
    canary = CANARY_TOKENS * 16 * shape.vocabulary
    return context(workers) + 2 * shape.parameters // workers + BUCKETS * bucket + layers + canary


def reference(shape: Shape, train: Train, lora: Lora | None) -> int:
    """For a KL term, the first weights of all that trains, in host memory."""
    return 2 * _trained(shape, train.layers, lora) if train.kl_weight else 0


def optimizer_at_rest(shape: Shape, layers: int | None, lora: Lora | None) -> int:
    """The FP32 masters and Adam's two moments, which colocation keeps in host memory."""
    return 12 * _trained(shape, layers, lora)


def offloaded_state(shape: Shape, layers: int | None, lora: Lora | None) -> int:
    """What colocation leaves of `trainer_state` in an update, which steps a tensor at a time."""
    resting = optimizer_at_rest(shape, layers, lora)
    return trainer_state(shape, layers, lora) - resting + min(resting, 6 * _largest_layer(shape))


def _trained(shape: Shape, layers: int | None, lora: Lora | None) -> int:
    if lora:
        return lora.rank * _sides(shape, routed=0) * (layers or shape.layers) // shape.layers
    return shape.decoder_parameters * layers // shape.layers if layers else shape.parameters


def _gathered(shape: Shape) -> int:
    """In a forward pass, FSDP holds the embeddings, one layer, and the next as it arrives."""
    embeddings = shape.parameters - shape.decoder_parameters
    return 2 * (embeddings + 2 * shape.decoder_parameters // shape.layers)


def weight_store(shape: Shape) -> int:
    """On a node that has all ranks of a replica: one copy, and a tenth for what undoes a step."""
    return (4 * shape.parameters if shape.fp32 else weights(shape)) * 11 // 10
