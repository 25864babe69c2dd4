"""All that the fleet uses of vLLM beyond its public interface. Start here to upgrade vLLM.

This file holds what differs between versions, and the patches of vLLM's classes and modules. Where
a private name has to be used elsewhere, `NAMES` lists it. The contract tests check that list in
both directions, against vLLM 0.32 and 0.35.
"""

import torch
from vllm import AsyncEngineArgs
from vllm.config import ModelConfig
from vllm.lora import layers as lora_layers
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.model_loader import reload
from vllm.platforms import current_platform

_LAYERS = "vllm.model_executor.layers"

NAMES: dict[str, tuple[str, ...]] = {
    # Patched below.
    f"{_LAYERS}.fused_moe:UnquantizedFusedMoEMethod": ("_setup_kernel",),
    f"{_LAYERS}.fused_moe.config:FusedMoEConfig": ("is_lora_enabled",),
    "vllm.lora.layers:FusedMoEWithLoRA": ("can_replace_layer",),
    "vllm.lora.layers:FusedMoE3DWithLoRA": ("can_replace_layer",),
    "vllm.platforms.interface:Platform": ("ray_device_key",),
    "vllm.v1.executor.ray_executor_v2": ("RayWorkerProc",),
    # Overridden in cpu/executors.py.
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor": ("_init_executor",),
    "vllm.v1.executor.ray_executor_v2:RayExecutorV2": (
        "_init_executor",
        "_build_runtime_env",
        "_get_actor_resource_kwargs",
    ),
    # cpu/repairs.py replaces `cpu_linear`, and the miniature sets the other.
    f"{_LAYERS}.utils": ("cpu_linear",),
    f"{_LAYERS}.linear": ("_cpu_skip_gemm_dispatch",),
    # Read or counted by the audit, and named in the profiles' promises.
    f"{_LAYERS}.attention.attention": ("_k_scale_cpu", "_v_scale_cpu"),
    f"{_LAYERS}.fused_moe.experts.trtllm_nvfp4_moe:TrtLlmNvFp4ExpertsMonolithic": (
        "_compute_g1_scale_c",
    ),
    f"{_LAYERS}.quantization.online.nvfp4:Nvfp4OnlineMoEMethod": ("_quantize_weights",),
    f"{_LAYERS}.quantization.mxfp4:Mxfp4MoEMethod": ("_setup_kernel",),
    # Read by the kimi_k3 profile's audit, and overridden by its miniature.
    "vllm.models.kimi_k3.nvidia.latent_moe_runner:LatentMoERunner": (
        "_fused_output_is_reduced",
        "_k3_latent_moe_tail_op",
        "_quant_method",
        "_use_fused_path",
    ),
    f"{_LAYERS}.quantization.mxfp4:Mxfp4Config": ("_make_moe_method",),
    f"{_LAYERS}.fused_moe.modular_kernel:FusedMoEExpertsMonolithic": (
        "_supports_activation",
        "_supports_current_device",
        "_supports_no_act_and_mul",
        "_supports_parallel_config",
        "_supports_quant_scheme",
    ),
}
"""By the module, or the module:class, that has them."""

NAMES_IN_0_32: dict[str, tuple[str, ...]] = {
    # cpu/repairs.py wraps the first and reads the second. 0.35 no longer has this runner.
    "vllm.v1.worker.cpu_model_runner:CPUModelRunner": ("sample_tokens", "discard_request_mask"),
}

LORA_ON_EMBEDDINGS = (
    {"enable_lora_embedding_modules": True}
    if hasattr(AsyncEngineArgs, "enable_lora_embedding_modules")
    else {}
)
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
