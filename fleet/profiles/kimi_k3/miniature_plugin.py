"""Registers the miniature with vLLM, and holds its MXFP4 experts.

They have vLLM's own parameters and loaders, and a kernel in plain torch.
"""

from typing import Any

import torch
from torch.nn.functional import grouped_mm
from vllm import ModelRegistry
from vllm.model_executor.layers.activation import SituAndMul
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.moe_output import UnfinalizedMoEOutput
from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPMonolithic,
)
from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config, Mxfp4MoEMethod

from fleet.profiles.kimi_k3 import mxfp4
from fleet.profiles.kimi_k3.miniature import MiniatureConfig  # the import registers it


def finalize(output: UnfinalizedMoEOutput) -> torch.Tensor:
    """The top-k weighting and sum, in FP32."""
    rows: torch.Tensor = output.gemm2_permuted[output.expanded_idx_to_permuted_idx].float()
    weights: torch.Tensor = output.expert_weights.float()
    return (rows * weights[..., None]).sum(1)


class MiniatureExpertsMonolithic(mk.FusedMoEExpertsMonolithic):
    """Routes for itself, and can stop before the top-k sum, as the TRTLLM kernel does."""

    def __init__(self, moe: FusedMoEConfig, quant_config: FusedMoEQuantConfig) -> None:
        super().__init__(moe, quant_config)
        experts, latent = moe.num_local_experts, moe.hidden_dim
        width = moe.intermediate_size_per_partition
        self._w13 = torch.empty(experts, 2 * width, latent, dtype=torch.bfloat16)
        self._w2 = torch.empty(experts, latent, width, dtype=torch.bfloat16)
        self._situ = SituAndMul(moe.activation_situ_beta, moe.activation_situ_linear_beta)

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self._w13.copy_(mxfp4.dequantize(mxfp4.Mxfp4(layer.w13_weight, layer.w13_weight_scale)))
        self._w2.copy_(mxfp4.dequantize(mxfp4.Mxfp4(layer.w2_weight, layer.w2_weight_scale)))

    def apply(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor, **routing: Any
    ) -> torch.Tensor | UnfinalizedMoEOutput:
        top_k = self.moe_config.experts_per_token
        for_k3 = {"use_grouped_topk": True, "renormalize": True, "scoring_func": "sigmoid"}
        names = "topk_group", "num_expert_group", "e_score_correction_bias"
        given = {name: routing[name] for name in names}
        weights, ids = select_experts(hidden_states, router_logits, top_k, **for_k3, **given)
        by_expert = ids.flatten().argsort(stable=True)
        ends = ids.flatten().bincount(minlength=len(self._w2)).cumsum(0).int()
        gate_up = grouped_mm(hidden_states[by_expert // top_k], self._w13.mT, offs=ends)
        output = UnfinalizedMoEOutput(
            gemm2_permuted=grouped_mm(self._situ(gate_up), self._w2.mT, offs=ends),
            expert_weights=weights,
            expanded_idx_to_permuted_idx=by_expert.argsort().view(-1, top_k).int(),
        )
        if self.moe_config.should_defer_moe_finalize(len(hidden_states)):
            return output
        return finalize(output).to(hidden_states.dtype)

    @staticmethod
    def activation_format() -> mk.FusedMoEActivationFormat:
        return mk.FusedMoEActivationFormat.Standard

    @staticmethod
    def _never_offered(*_: Any) -> bool:
        """These questions are for upstream's oracle, and it never selects this class."""
        return False

    _supports_current_device = _supports_no_act_and_mul = _supports_activation = _never_offered
    _supports_quant_scheme = _supports_parallel_config = _never_offered


class MiniatureMoEMethod(Mxfp4MoEMethod):
    def __init__(self, moe: FusedMoEConfig) -> None:
        FusedMoEMethodBase.__init__(self, moe)  # Mxfp4MoEMethod's finds no SiTU kernel on a CPU
        self.mxfp4_backend = Mxfp4MoeBackend.EMULATION
        self.experts_cls = MiniatureExpertsMonolithic

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self.moe_kernel is None:  # type: ignore[has-type]
            self.moe_quant_config = FusedMoEQuantConfig.make()  # activations stay BF16
            experts = self.experts_cls(self.moe, self.moe_quant_config)
            self.moe_kernel = mk.FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPMonolithic(), experts)
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)


@register_quantization_config(MiniatureConfig.model_type)
class MiniatureQuantization(Mxfp4Config):
    @classmethod
    def get_name(cls) -> str:
        return MiniatureConfig.model_type

    def _make_moe_method(self, moe: FusedMoEConfig) -> FusedMoEMethodBase:
        return MiniatureMoEMethod(moe)


# By name, so that vLLM imports it late. K3's modules import numba, and a CPU worker fails to start
# if numba is already loaded.
ModelRegistry.register_model(
    "KimiK3MiniatureForCausalLM", "fleet.profiles.kimi_k3.miniature_vllm:KimiK3MiniatureForCausalLM"
)
