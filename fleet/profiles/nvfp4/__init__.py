"""Online NVFP4: the trainer sends BF16, and each replica quantizes the experts at every load."""

from collections.abc import Mapping
from typing import Any

from fleet.errors import ConfigError
from fleet.models.shape import Shape
from fleet.profiles import Profile, Promise, selection
from fleet.profiles.selection import Kernels, Target

BLOCK = 16
"""So many values share a scale."""
PORTABLE = "fleet_nvfp4"
"""The name under which vLLM knows the method in moe.py."""
SCALES = {"g1_alphas": "w13_weight_scale_2", "g2_alphas": "w2_weight_scale_2"}


class Nvfp4(Profile, name="nvfp4"):
    kernels = (
        "on SM100, vLLM's nvfp4_per_token on FlashInfer TRTLLM; "
        "elsewhere, experts rounded to NVFP4 on the platform's BF16 kernel"
    )
    trainer_gap = 1.0

    fixed = {"quantization": PORTABLE, "enable_expert_parallel": False}
    cuda_defaults = {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}
    sm100 = {"quantization": "nvfp4_per_token", "moe_backend": "flashinfer_trtllm"}

    promises = {
        "Nvfp4OnlineMoEMethod": Promise("_quantize_weights", keeps_kernel=True, scales=SCALES),
        "Nvfp4MoEMethod": Promise("round_weights", keeps_kernel=True),
    }

    def check_pool(self, key: str, shape: Shape, ranks: int, device: str) -> None:
        if not shape.experts:
            raise ConfigError(f"{key}.profile: nvfp4 quantizes experts, and the model has none")
        if shape.hidden % BLOCK or shape.expert_width % (BLOCK * ranks):
            raise ConfigError(
                f"{key}.tensor_parallel: NVFP4 needs the hidden size ({shape.hidden}) and each "
                f"rank's share of an expert ({shape.expert_width} / {ranks}) "
                f"to be multiples of {BLOCK}"
            )

    def kernels_on(
        self, key: str, shape: Shape, engine: Mapping[str, Any], target: Target
    ) -> Kernels:
        attention = f"attention on {selection.attention(shape, engine, target)}"
        if target.generation == selection.BLACKWELL:
            # A config may name a backend for the other GPUs that it runs on.
            asked, backend = selection.moe_backend(engine), self.sm100["moe_backend"]
            names = [other.name for other in selection.BF16_BACKENDS]
            selection.check_among(key, asked, names, "this profile's experts")
            instead = "" if asked in ("auto", backend) else f" (here it replaces {asked})"
            text = f"NVFP4 experts (nvfp4_per_token) on {backend}{instead}, and {attention}"
            return Kernels(text, expert_scale=9 / 32)
        bf16 = selection.bf16_experts(key, engine, target)
        if bf16.padding(shape, engine["tensor_parallel_size"]) > 1:
            raise ConfigError(
                f"{key}: {bf16.name} would pad the experts, which nvfp4 cannot round on this GPU. "
                "Set engine.moe_backend=triton"
            )
        return Kernels(
            f"experts rounded to NVFP4 but held in BF16 on {bf16.name}, since only SM100 has "
            f"NVFP4 kernels, and {attention}"
        )

    def plugins(self, shape: Shape) -> list[str]:
        return ["fleet.profiles.nvfp4.moe"]
