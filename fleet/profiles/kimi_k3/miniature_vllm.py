"""The miniature as vLLM serves it. Importing this file registers it, and replaces K3's runner.

The model is vLLM's Llama, with vLLM's KimiMoE in place of its MLPs. The experts have vLLM's MXFP4
parameters and loaders. Only the kernel and the fused tail, which need an SM100 GPU, are written
here in plain torch.
"""

from collections.abc import Iterable
from copy import copy
from typing import Any, NamedTuple

import torch
from torch.nn.functional import grouped_mm
from vllm import ModelRegistry
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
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
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM
from vllm.model_executor.models.utils import WeightsMapper, extract_layer_index
from vllm.models.kimi_k3.nvidia.latent_moe_runner import LatentMoERunner
from vllm.models.kimi_k3.nvidia.model import KimiMoE

from fleet.profiles.kimi_k3 import (
    MINIATURE_TYPE,
    miniature,  # noqa: F401  (it registers the config class)
    mxfp4,
)

FROM_K3_NAMES = WeightsMapper(
    orig_to_new_prefix={"language_model.": ""}, orig_to_new_suffix={".weight_packed": ".weight"}
)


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
        weights, ids = select_experts(
            hidden_states,
            router_logits,
            top_k,
            use_grouped_topk=True,
            renormalize=True,
            scoring_func="sigmoid",
            topk_group=routing["topk_group"],
            num_expert_group=routing["num_expert_group"],
            e_score_correction_bias=routing["e_score_correction_bias"],
        )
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


@register_quantization_config(MINIATURE_TYPE)
class MiniatureQuantization(Mxfp4Config):
    @classmethod
    def get_name(cls) -> str:
        return MINIATURE_TYPE

    def _make_moe_method(self, moe: FusedMoEConfig) -> FusedMoEMethodBase:
        return MiniatureMoEMethod(moe)


class Contract(NamedTuple):
    hidden_size: int
    latent_size: int
    rms_eps: float
    experts_per_token: int
    """0 for a tail that takes only finalized output."""
    max_num_tokens: int = 128


class MiniatureTail:
    """Finalizes top-k, reduces, normalizes and projects up, in one call."""

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        # The real tail compiles a kernel for each shape at warm-up, and can run no other.
        self.warm_up_shapes = {
            (tokens, top_k)
            for tokens in range(1, contract.max_num_tokens + 1)
            for top_k in (0, contract.experts_per_token)
        }
        self.deferred_calls = 0

    def __call__(
        self,
        routed: torch.Tensor | UnfinalizedMoEOutput,
        shared: torch.Tensor,
        norm_weight: torch.Tensor,
        up_weight: torch.Tensor,
    ) -> torch.Tensor:
        deferred = not isinstance(routed, torch.Tensor)
        shape = (
            len(shared),
            0 if isinstance(routed, torch.Tensor) else routed.expert_weights.shape[1],
        )
        if shape not in self.warm_up_shapes:
            raise RuntimeError(
                f"the miniature's tail was not warmed up for (tokens, top-k) {shape}"
            )
        self.deferred_calls += deferred
        partials = torch.cat([finalize(routed) if deferred else routed.float(), shared.float()], 1)
        sizes = [self.contract.latent_size, self.contract.hidden_size]
        latent, shared = tensor_model_parallel_all_reduce(partials).split(sizes, dim=1)
        latent = torch.rms_norm(latent, sizes[:1], norm_weight.float(), self.contract.rms_eps)
        return torch.addmm(shared, latent, up_weight.float().T).to(up_weight.dtype)


class MiniatureRunner(LatentMoERunner):
    """vLLM's runner, with a tail that needs no SM100."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        moe = self.moe_config
        self.enable_k3_latent_moe_tail_fusion = self._use_fused_path() and moe.tp_size in (8, 16)
        if not self.enable_k3_latent_moe_tail_fusion:
            return
        if self.experts_can_defer():
            moe.defer_moe_finalize()  # which takes effect only if the topology allows
        transform = self.routed_output_transform
        hidden, latent = transform.up_proj.weight.shape
        top_k = moe.experts_per_token if moe.use_deferred_moe_finalize else 0
        contract = Contract(hidden, latent, transform.norm.variance_epsilon, top_k)
        self._k3_latent_moe_tail_op = MiniatureTail(contract)
        moe.limit_deferred_moe_finalize(contract.max_num_tokens)

    def experts_can_defer(self) -> bool:
        """From the selected class: the kernel is None until the weights load."""
        return self._quant_method.experts_cls is MiniatureExpertsMonolithic


class MiniatureLayer(LlamaDecoderLayer):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__(vllm_config, prefix)
        config = copy(vllm_config.model_config.hf_config)
        if extract_layer_index(prefix) < config.first_k_dense_replace:
            return
        config.hidden_act = "situ"
        block = KimiMoE(config, vllm_config, vllm_config.quant_config, f"{prefix}.block_sparse_moe")
        experts = block.experts.routed_experts
        experts.ckpt_gate_proj_name, experts.ckpt_up_proj_name = "w1", "w3"
        experts.ckpt_down_proj_name = "w2"
        # The tail reads this weight, which a CPU's matrix kernel would pack and drop.
        block.routed_expert_up_proj._cpu_skip_gemm_dispatch = True
        del self.mlp
        self.block_sparse_moe = block
        object.__setattr__(self, "mlp", block)  # where Llama looks, but no second submodule


class KimiK3MiniatureForCausalLM(LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=MiniatureLayer)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
        return super().load_weights(FROM_K3_NAMES.apply(weights))


MiniatureRunner.register_oot(MiniatureRunner, name="LatentMoERunner")
ModelRegistry.register_model("KimiK3MiniatureForCausalLM", KimiK3MiniatureForCausalLM)
