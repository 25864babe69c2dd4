"""Memory estimates, in bytes. They size Ray's reservations, and are not limits."""

from fleet.shape import PACKED_MXFP4, Shape

GIB = 1 << 30

# A Python process that has imported torch and vLLM, less what it shares with its siblings.
PROCESS = 3 * GIB // 4
# A CPU engine has no device to fill, so its KV cache is sized for this many tokens.
CPU_KV_TOKENS = 16_384

GPUS = {"B300": 288 * 10**9, "B200": 180 * 10**9, "H200": 141 * 10**9}
GPU_UTILIZATION = 0.92  # the share of a GPU that vLLM takes by default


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


def trainer_state(shape: Shape, layers: int | None) -> int:
    trained = (
        shape.parameters if layers is None else shape.decoder_parameters * layers // shape.layers
    )
    # Per trained value: a BF16 gradient, and in FP32 the master, its gradient and two moments.
    return 2 * shape.parameters + 18 * trained


def weight_store(shape: Shape) -> int:
    """Per node: the committed version and the staged one, as the checkpoint stores them."""
    return 2 * (4 * shape.parameters if shape.fp32 else weights(shape))
