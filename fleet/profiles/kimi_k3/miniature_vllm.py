"""The miniature as vLLM serves it: vLLM's Llama, with vLLM's KimiMoE in place of its MLPs.

K3's fused tail needs an SM100 GPU, so importing this file replaces K3's runner with one whose tail
is plain torch.
"""

from collections.abc import Iterable
from copy import copy
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.moe_output import UnfinalizedMoEOutput
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM
from vllm.model_executor.models.utils import WeightsMapper, extract_layer_index
from vllm.models.kimi_k3.nvidia.latent_moe_runner import LatentMoERunner
from vllm.models.kimi_k3.nvidia.model import KimiMoE

from fleet.profiles.kimi_k3.miniature_plugin import MiniatureExpertsMonolithic, finalize

FROM_K3_NAMES = WeightsMapper(
    orig_to_new_prefix={"language_model.": ""}, orig_to_new_suffix={".weight_packed": ".weight"}
)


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
        tokens = range(1, contract.max_num_tokens + 1)
        self.warm_up_shapes = set(product(tokens, (0, contract.experts_per_token)))
        self.deferred_calls = 0

    def __call__(
        self,
        routed: Tensor | UnfinalizedMoEOutput,
        shared: Tensor,
        norm_weight: Tensor,
        up_weight: Tensor,
    ) -> Tensor:
        deferred = not isinstance(routed, Tensor)
        top_k = 0 if isinstance(routed, Tensor) else routed.expert_weights.shape[1]
        if (shape := (len(shared), top_k)) not in self.warm_up_shapes:
            raise RuntimeError(f"the tail was not warmed up for (tokens, top-k) {shape}")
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
        del self.mlp
        self.block_sparse_moe = block
        object.__setattr__(self, "mlp", block)  # where Llama looks, but no second submodule


class KimiK3MiniatureForCausalLM(LlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix, layer_type=MiniatureLayer)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Any:
        return super().load_weights(FROM_K3_NAMES.apply(weights))


MiniatureRunner.register_oot(MiniatureRunner, name="LatentMoERunner")
