"""The MoE method for hardware that has no NVFP4 kernel. Importing it registers it with vLLM."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import amax_for_moe_weight_quant

from fleet.profiles._rounded import RoundedMoEMethod
from fleet.profiles.nvfp4 import PORTABLE, codec


class Nvfp4MoEMethod(RoundedMoEMethod):
    def round_weights(self, layer: RoutedExperts) -> None:
        for weights in (layer.w13_weight, layer.w2_weight):  # gate and up share a global scale
            codec.dequantize(self.quantize(weights), out=weights)

    def quantize(self, weights: torch.Tensor) -> codec.Nvfp4:
        amax = amax_for_moe_weight_quant(codec.expert_amax(weights), self.moe.tp_size)
        return codec.quantize(weights, amax)


@register_quantization_config(PORTABLE)
class Nvfp4Config(QuantizationConfig):
    """Only the routed experts are quantized, as under upstream's `nvfp4_per_token`."""

    def get_name(self) -> str:
        return PORTABLE

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Nvfp4Config":
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            return Nvfp4MoEMethod(layer.moe_config)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
