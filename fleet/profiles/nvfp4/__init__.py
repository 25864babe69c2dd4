"""Online NVFP4: the trainer sends BF16, and each replica quantizes the experts at every load."""

from fleet.errors import ConfigError
from fleet.models.shape import Shape
from fleet.profiles import Profile, Promise

BLOCK = 16
"""So many values share a scale."""
PORTABLE = "fleet_nvfp4"
"""The name under which vLLM knows the method in moe.py."""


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
        "Nvfp4OnlineMoEMethod": Promise("_quantize_weights", keeps_kernel=True),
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

    def plugins(self, shape: Shape) -> list[str]:
        return ["fleet.profiles.nvfp4.moe"]
