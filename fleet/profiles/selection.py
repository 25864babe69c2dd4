"""Which kernels vLLM chooses on a GPU. Contract tests hold these tables to vLLM's own selection."""

from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from fleet.errors import ConfigError
from fleet.models.shape import Shape

HOPPER, BLACKWELL = 9, 10
GENERATIONS = {HOPPER: "SM90 (H100, H200)", BLACKWELL: "SM100 (B200, B300)", 12: "SM120"}

MOE_BACKENDS = (
    *("auto", "triton", "batched_triton", "triton_unfused", "cutlass", "marlin", "humming"),
    *("deep_gemm", "deep_gemm_mega_moe", "b12x", "flydsl", "hpc", "emulation"),
    *("flashinfer_trtllm", "flashinfer_cutlass", "flashinfer_cutedsl", "flashinfer_b12x"),
    *("flashinfer_moe_ep_cutedsl", "flashinfer_moe_ep_mega_deep_gemm"),
    *("aiter", "aiter_mega_moe", "aiter_triton_mxfp4_bf16", "aiter_triton_mxfp4_mxfp4"),
    *("aiter_flydsl_mxfp4_bf16", "aiter_triton_mxfp8_mxfp8"),
    *("rdna3", "rdna3_int4_int8", "rdna_hybrid"),
)
"""Every name that vLLM knows, whatever the hardware and the weights."""

ATTENTION_BACKENDS = (
    *("AUTO", "AMX_MLA", "B12X", "CAKE", "CPU_ATTN", "CPU_MLA", "CUSTOM", "CUTLASS_MLA"),
    *("CUTLASS_MSA", "FLASHINFER", "FLASHINFER_MLA", "FLASHINFER_MLA_SPARSE"),
    *("FLASHINFER_MLA_SPARSE_DSV4", "FLASHINFER_MLA_SPARSE_DSV41", "FLASHINFER_MLA_SPARSE_SM120"),
    *("FLASHINFER_MLA_SPARSE_SM90", "FLASHINFER_TS", "FLASHMLA", "FLASHMLA_MEGA_ATTN_DSV41"),
    *("FLASHMLA_SPARSE", "FLASHMLA_SPARSE_DSV4", "FLASHMLA_SPARSE_DSV41", "FLASH_ATTN"),
    *("FLASH_ATTN_DIFFKV", "FLASH_ATTN_MLA", "FLASH_ATTN_MLA_SPARSE", "FLASH_ATTN_MLA_SPARSE_FA4"),
    *("FLEX_ATTENTION", "HPC_ATTN", "KIMI_K3_KV_BALANCED_MLA", "MINIMAX_M3_SPARSE"),
    *("NEMOTRON_SHORTCUT_SDSA", "NO_ATTENTION", "ROCM_AITER_FA", "ROCM_AITER_MLA"),
    *("ROCM_AITER_MLA_SPARSE", "ROCM_AITER_TRITON_MLA", "ROCM_AITER_UNIFIED_ATTN", "ROCM_ATTN"),
    *("ROCM_FLASHMLA_SPARSE_DSV4", "ROCM_FLASHMLA_SPARSE_DSV41", "ROCM_OCTAVE", "ROCM_RDNA_ATTN"),
    *("ROCM_SEGMENTED_ATTN", "STEP5_DSA", "TOKENSPEED_MLA", "TORCH_SDPA", "TRITON_ATTN"),
    *("TRITON_ATTN_DIFFKV", "TRITON_FLASHINFER", "TRITON_FLASH_ATTN", "TRITON_MLA", "TRITON_MSA"),
    *("TURBOQUANT", "ULTRAQUANT", "XPU_ATTN", "XPU_MLA_SPARSE"),
)
"""Likewise, for attention."""


class Target(NamedTuple):
    """What kernels are chosen for."""

    capability: int
    """The GPU's compute capability, such as 90 for an H100."""
    vllm: tuple[int, ...]

    @property
    def generation(self) -> int:
        return self.capability // 10


class Kernels(NamedTuple):
    text: str
    """For `fleet check` to print."""
    expert_scale: float = 1
    """The bytes that the experts take on the GPUs, for each that they take in the checkpoint."""
    dense_scale: float = 1
    """Likewise for the decoder's other layers."""


class Backend(NamedTuple):
    """A kernel for the experts of an MoE."""

    name: str
    """Its `moe_backend`."""
    generations: tuple[int, ...] = ()
    """Of the GPUs that run it, unless all do."""
    tile: int = 1
    """It pads each rank's share of an expert's width to a multiple of this."""
    since: tuple[int, ...] = ()
    """The first of the supported versions of vLLM that has it."""
    whole_experts: bool = False
    """Whether the ranks divide the experts among them, and not each expert's width."""

    def needs(self, target: Target) -> str | None:
        """What the target lacks, if anything."""
        if self.generations and target.generation not in self.generations:
            gpus = " or ".join(GENERATIONS[generation] for generation in self.generations)
            return f"{gpus}, and this GPU is SM{target.capability}"
        return f"vLLM {'.'.join(map(str, self.since))}" if target.vllm < self.since else None

    def padding(self, shape: Shape, ranks: int) -> float:
        """By what factor it widens the experts."""
        width = max(1, shape.expert_width // (1 if self.whole_experts else ranks))
        return (width + -width % self.tile) / width


BF16_BACKENDS = (  # in the order of vLLM's preference
    Backend("flashinfer_trtllm", (BLACKWELL,), tile=128),
    Backend("flashinfer_cutedsl", (HOPPER,), tile=32, since=(0, 36)),
    Backend("triton"),
    Backend("flashinfer_cutlass", (HOPPER, BLACKWELL, 12)),
    Backend("batched_triton"),
)


FP8_BACKENDS = (Backend("cutlass", (HOPPER, BLACKWELL)), Backend("triton"))
"""For a scale per channel. vLLM also has Humming, whose kernel a reload cannot keep."""


def as_vllm_reads(backend: str) -> str:
    return backend.lower().replace("-", "_")


def moe_backend(engine: Mapping[str, Any]) -> str:
    return asked_for("moe_backend", engine)


def asked_for(argument: str, engine: Mapping[str, Any]) -> str:
    """The backend that these engine arguments name, at their top or in `kernel_config`."""
    asked = as_vllm_reads(str(engine.get(argument, "auto")))
    nested = as_vllm_reads(str(engine.get("kernel_config", {}).get(argument, "auto")))
    return nested if asked == "auto" else asked


def check_among(key: str, asked: str, names: Container[str], experts: str) -> None:
    if asked != "auto" and asked not in names:
        known = ", ".join(name for name in MOE_BACKENDS if name in names)
        raise ConfigError(f"{key}: moe_backend={asked} cannot run {experts}. These can: {known}")


def choose(
    key: str, asked: str, backends: tuple[Backend, ...], experts: str, target: Target
) -> Backend:
    """The backend that was asked for, or for `auto` the first that the target runs."""
    by_name = {backend.name: backend for backend in backends}
    check_among(key, asked, by_name, experts)
    runnable = [backend for backend in backends if not backend.needs(target)]
    backend = by_name.get(asked, runnable[0])
    if needs := backend.needs(target):
        others = ", ".join(other.name for other in runnable)
        raise ConfigError(f"{key}: moe_backend={asked} needs {needs}. Use one of auto, {others}")
    return backend


def bf16_experts(key: str, engine: Mapping[str, Any], target: Target) -> Backend:
    backend = choose(key, moe_backend(engine), BF16_BACKENDS, "BF16 experts", target)
    return backend._replace(whole_experts=bool(engine.get("enable_expert_parallel")))


def attention(shape: Shape, engine: Mapping[str, Any], target: Target) -> str:
    """vLLM's name for it. For an unusual head size, it may take the next in its order."""
    asked = engine.get("attention_backend") or engine.get("attention_config", {}).get("backend")
    if asked and str(asked).upper() != "AUTO":
        return str(asked).upper()
    if shape.latent_kv:
        latent = {HOPPER: "FLASH_ATTN_MLA", BLACKWELL: "FLASHINFER_MLA"}
        return latent.get(target.generation, "TRITON_MLA")
    fp8_too_early = target.generation < HOPPER and "fp8" in str(engine.get("kv_cache_dtype"))
    return "FLASHINFER" if target.generation == BLACKWELL or fp8_too_early else "FLASH_ATTN"
