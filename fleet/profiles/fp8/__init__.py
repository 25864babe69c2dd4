"""Online FP8: the trainer sends BF16, and each replica quantizes its layers at every load."""

from collections.abc import Mapping
from typing import Any

from fleet.errors import ConfigError
from fleet.models.shape import Shape
from fleet.profiles import Profile, Promise, selection
from fleet.profiles.selection import Kernels, Target

SCHEME = "fp8_per_channel"
"""Unlike a block, a row has the same scale however the ranks split it, and needs no padding."""
METHOD = "fleet_fp8"
"""The name under which vLLM knows the config in methods.py."""
ADA = 89
"""The first compute capability with FP8 kernels."""
ALIGNMENT = 16
"""Of the matrices in CUTLASS's experts kernel, which does not pad them."""
SCALES = {"w1_scale": "w13_weight_scale", "w2_scale": "w2_weight_scale"}


class Fp8(Profile, name="fp8"):
    kernels = (
        f"from SM{ADA} on, vLLM's {SCHEME}; "
        "elsewhere, layers rounded to FP8 on the platform's BF16 kernels"
    )
    trainer_gap = 0.7
    peer_gap = 0.5  # rounding the activations magnifies the noise between two replicas

    fixed = {"quantization": METHOD}

    promises = {
        "Fp8PtpcOnlineLinearMethod": Promise("process_weights_after_loading", keeps_kernel=True),
        "Fp8MoEMethod": Promise("_setup_kernel", keeps_kernel=True, scales=SCALES),
        "RoundedFp8LinearMethod": Promise("round_weights", keeps_kernel=True),
        "RoundedFp8MoEMethod": Promise("round_weights", keeps_kernel=True),
    }

    def kernels_on(
        self, key: str, shape: Shape, engine: Mapping[str, Any], target: Target
    ) -> Kernels:
        attention = f"attention on {selection.attention(shape, engine, target)}"
        if target.capability < ADA:
            bf16 = selection.bf16_experts(key, engine, target) if shape.experts else None
            experts = f", with the experts on {bf16.name}" if bf16 else ""
            return Kernels(
                f"layers rounded to FP8 but held in BF16{experts}, since FP8 kernels need "
                f"SM{ADA} or later, and {attention}"
            )
        if shape.model_type == "gpt_oss":  # its loader writes to them before they have memory
            raise ConfigError(f"{key}.profile: vLLM's FP8 cannot load gpt-oss's experts. Use bf16")
        _check_dense(key, engine)
        dense, dense_scale = f"FP8 layers ({SCHEME}) on cutlass", _size(shape.hidden)
        if not shape.experts:
            return Kernels(f"{dense}, and {attention}", dense_scale=dense_scale)
        asked, gated = selection.moe_backend(engine), shape.mlp_matrices == 3
        backends = tuple(one for one in selection.FP8_BACKENDS if gated or one.name == "triton")
        backend = selection.choose(key, asked, backends, "FP8 experts", target)
        ranks = 1 if engine.get("enable_expert_parallel") else engine["tensor_parallel_size"]
        hidden, width = shape.latent or shape.hidden, max(1, shape.expert_width // ranks)
        if backend.name == "cutlass" and (hidden % ALIGNMENT or width % ALIGNMENT):
            raise ConfigError(
                f"{key}: cutlass needs the hidden size ({hidden}) and each rank's share of an "
                f"expert ({width}) to be multiples of {ALIGNMENT}. Set engine.moe_backend=triton"
            )
        text = f"{dense}, FP8 experts on {backend.name}, and {attention}"
        return Kernels(text, (2 * _size(hidden) + _size(width)) / 3, dense_scale)

    def plugins(self, shape: Shape) -> list[str]:
        return ["fleet.profiles.fp8.methods"]


def _check_dense(key: str, engine: Mapping[str, Any]) -> None:
    """Only CUTLASS is known to reload in place. Marlin and Humming would skip the activations."""
    by_format = engine.get("kernel_config", {}).get("linear_backend_per_quant") or {}
    asked = by_format.get("fp8_w8a8") or selection.asked_for("linear_backend", engine)
    if asked not in ("auto", "cutlass"):
        raise ConfigError(f"{key}: fp8 needs linear_backend auto or cutlass, not {asked}")


def _size(columns: int) -> float:
    """Of a row with its FP32 scale, for each byte that it takes in BF16."""
    return (columns + 4) / (2 * columns)
