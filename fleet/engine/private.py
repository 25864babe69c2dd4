"""Our patches of vLLM, and what differs between its versions. Start here to upgrade vLLM.

tests/engine/test_private.py also lists the private names that a subclass or the audit needs.
"""

import torch
from vllm import AsyncEngineArgs
from vllm.config import ModelConfig
from vllm.lora import layers as lora_layers
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.model_loader import reload
from vllm.platforms import current_platform

_EMBEDDINGS = "enable_lora_embedding_modules"
LORA_ON_EMBEDDINGS = {_EMBEDDINGS: True} if hasattr(AsyncEngineArgs, _EMBEDDINGS) else {}
"""Engine arguments. 0.32 always adapts embeddings, and 0.35 has to be asked."""

ADAPTS_KV_B_PROJ = hasattr(lora_layers, "MLAKVBProjWithLoRA")
"""Before 0.35, decoding reads a copy of `kv_b_proj` that leaves the adapter out."""

_HAS_RELOAD_MODES = hasattr(reload, "start_reload")  # 0.35


def start_reload(model: torch.nn.Module) -> None:
    if _HAS_RELOAD_MODES:
        reload.start_reload(model)
    else:
        reload.initialize_layerwise_reload(model)


def finish_reload(model: torch.nn.Module, config: ModelConfig, device: torch.device) -> None:
    if _HAS_RELOAD_MODES:
        reload.finish_reload(model, config, device)
    else:
        reload.finalize_layerwise_reload(model, config)


class Bf16MoEMethod(UnquantizedFusedMoEMethod):
    """Upstream's `_setup_kernel` runs the experts' post-load processing on the first load only.

    On a CPU that step packs the weights for the kernel, so after a reload the output is garbage.
    """

    def _setup_kernel(self, layer: RoutedExperts, w13: torch.Tensor, w2: torch.Tensor) -> None:
        reloading = self.moe_kernel is not None
        super()._setup_kernel(layer, w13, w2)
        if reloading:
            self.moe_kernel.fused_experts.process_weights_after_loading(layer)


def mend_bf16_experts() -> None:
    UnquantizedFusedMoEMethod.register_oot(Bf16MoEMethod)


def keep_lora_off_experts() -> None:
    """With LoRA on, vLLM moves every MoE to a kernel that takes adapters, and has none for CPUs.

    No option stops that. The fleet adapts no experts, so they keep their profile's kernel.
    """
    FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)
    for wrapper in lora_layers.FusedMoEWithLoRA, lora_layers.FusedMoE3DWithLoRA:
        wrapper.can_replace_layer = staticmethod(lambda **_: False)


def run_ray_workers_on_cpus(worker: type) -> None:
    """vLLM's Ray executor finds each rank's bundle by its GPU, and always uses its own actor."""
    from vllm.v1.executor import ray_executor_v2  # it imports Ray

    current_platform.ray_device_key = "CPU"
    ray_executor_v2.RayWorkerProc = worker
