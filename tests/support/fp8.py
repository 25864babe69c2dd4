"""What FP8 makes of a model, by vLLM's own quantizer, and a Hopper GPU for vLLM's methods."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts.triton_cutlass_moe import TritonOrCutlassExperts
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization.online import fp8 as upstream
from vllm.model_executor.layers.quantization.utils.quant_utils import weight_amax

from fleet.profiles.fp8 import methods


def oracle(rows, **_):
    """The E4M3 values, and a column of scales."""
    scales = upstream._fp8_channel_scale(weight_amax(rows, dim=-1, keepdim=True))
    return upstream._fp8_quant_per_channel(rows, scales), scales


def rounded(weights):
    values, scales = oracle(weights.flatten(0, -2))
    return (values.float() * scales).to(weights.dtype).view(weights.shape)


@torch.no_grad()
def rounded_model(model):
    for name, parameter in model.named_parameters():
        if "_proj" in name and parameter.ndim > 1:
            parameter.copy_(rounded(parameter))
    return model


@contextmanager
def hopper():
    """Replace only the calls of upstream's online FP8 that need a GPU. Nothing can then run."""
    (cutlass,) = (
        kernel
        for kernels in linear._POSSIBLE_FP8_KERNELS.values()
        for kernel in kernels
        if kernel.__name__.startswith("Cutlass")
    )
    experts = Fp8MoeBackend.VLLM_CUTLASS, TritonOrCutlassExperts
    with (
        patch.object(methods, "has_fp8_kernels", lambda: True),
        patch.object(linear, "choose_scaled_mm_linear_kernel", lambda *_, **__: cutlass),
        patch.object(cutlass, "is_supported", lambda *_: (True, None)),
        patch.object(upstream, "select_fp8_moe_backend", lambda **_: experts),
        patch.object(upstream.ops, "scaled_fp8_quant", oracle),
    ):
        yield
