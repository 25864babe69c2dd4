"""The miniature for vLLM: upstream's Llama, with upstream's KimiMoE in place of its MLPs.

vLLM imports this only in order to serve the miniature.
"""

from collections.abc import Iterable
from copy import copy
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.models.llama import LlamaDecoderLayer, LlamaForCausalLM
from vllm.model_executor.models.utils import WeightsMapper, extract_layer_index
from vllm.models.kimi_k3.nvidia.model import KimiMoE

from fleet.miniature.runner import MiniatureRunner

MiniatureRunner.register_oot(MiniatureRunner, name="LatentMoERunner")

FROM_K3_NAMES = WeightsMapper(
    orig_to_new_prefix={"language_model.": ""}, orig_to_new_suffix={".weight_packed": ".weight"}
)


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
