"""Chooses each layer's method as the model is built. Importing it registers it with vLLM."""

from typing import Any

import torch
from vllm.config.quantization import QuantizationConfigArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    UnquantizedLinearMethod,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    amax_for_moe_weight_quant,
    amax_for_tp_weight_quant,
)
from vllm.platforms import current_platform

from fleet.engine import private
from fleet.profiles._rounded import RoundedMoEMethod
from fleet.profiles.fp8 import ADA, METHOD, SCHEME, codec

ROUTERS = r"re:(.*[._])?(gate|router)(\..*)?$"
"""A rounded router would send tokens to other experts than the trainer's, and it is small."""
TOWERS = r"re:.*(visual|vision|audio|projector|connector)"
LATENT_INPUTS = r"re:.*(q|kv)_a_proj"
"""On Hopper and Blackwell, vLLM gives DeepSeek V3's a BF16 kernel before it is quantized."""
MAMBA_INPUTS = r"re:.*mixer\.in_proj"
"""With more ranks than groups, Mamba 2's own loader would write to them before they have memory."""


@register_weight_loader_v2_supported_method  # as its base is, by name
class RoundedFp8LinearMethod(UnquantizedLinearMethod):
    def process_weights_after_loading(self, layer: LinearBase) -> None:
        self.round_weights(layer)
        super().process_weights_after_loading(layer)

    def round_weights(self, layer: LinearBase) -> None:
        shares_rows = layer.weight.shape[-1] != layer.input_size
        amax = amax_for_tp_weight_quant(codec.row_amax(layer.weight), shares_rows)
        codec.round_(layer.weight, amax)


class RoundedFp8MoEMethod(RoundedMoEMethod):
    def round_weights(self, layer: RoutedExperts) -> None:
        w13, w2 = layer.w13_weight, layer.w2_weight
        codec.round_(w13, codec.row_amax(w13))
        codec.round_(w2, amax_for_moe_weight_quant(codec.row_amax(w2), self.moe.tp_size))


def has_fp8_kernels() -> bool:
    return bool(current_platform.is_cuda() and current_platform.has_device_capability(ADA))


@register_quantization_config(METHOD)
class Fp8Config(OnlineQuantizationConfig):
    """On any hardware, upstream's config says which layers are quantized."""

    def __init__(self) -> None:
        ignore = [ROUTERS, TOWERS, LATENT_INPUTS, MAMBA_INPUTS]
        super().__init__(QuantizationConfigArgs(linear=SCHEME, moe=SCHEME, ignore=ignore))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if self.resolve_quant_method_cls(type(layer), prefix):
            if isinstance(layer, RoutedExperts):
                method = private.Fp8MoEMethod if has_fp8_kernels() else RoundedFp8MoEMethod
                return method(moe=layer.moe_config)
            if not has_fp8_kernels():
                return RoundedFp8LinearMethod()
        return super().get_quant_method(layer, prefix)


private.mend_fp8_padding()
