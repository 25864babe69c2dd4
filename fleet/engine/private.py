"""Our patches of vLLM, and what differs between its versions. Start here to upgrade vLLM.

continuing.py has two more. tests/engine/test_private.py lists every private name that we need.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch
from vllm import AsyncEngineArgs
from vllm.config import ModelConfig, StructuredOutputsConfig
from vllm.lora import layers as lora_layers
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PtpcOnlineMoEMethod
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform
from vllm.v1.engine.logprobs import LogprobsProcessor

_EMBEDDINGS = "enable_lora_embedding_modules"
LORA_ON_EMBEDDINGS = {_EMBEDDINGS: True} if hasattr(AsyncEngineArgs, _EMBEDDINGS) else {}
"""Engine arguments. 0.32 always adapts embeddings, and 0.36 has to be asked."""

ADAPTS_KV_B_PROJ = hasattr(lora_layers, "MLAKVBProjWithLoRA")
"""In 0.32, decoding reads a copy of `kv_b_proj` that leaves the adapter out."""

_HAS_RELOAD_MODES = hasattr(reload, "start_reload")  # 0.36

ONE_GRAMMAR_BACKEND = (
    {}
    if _HAS_RELOAD_MODES
    else {"structured_outputs_config": StructuredOutputsConfig(backend="xgrammar")}
)
"""Engine arguments. 0.32 chooses one for each request, but compiles all with the first's."""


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


@contextmanager
def as_at_cold_start(
    model: torch.nn.Module,
) -> Iterator[dict[torch.nn.Module, dict[str, torch.Tensor]]]:
    """Give the model its tensors in the checkpoint's format, with a cold start's loaders.

    The caller must write to none. They are meta tensors unless the kernel's own will do, since some
    loaders, such as Kimi K3's, refresh a further copy only for a real one.
    It gives each layer's tensors, but for attention's, whose scales vLLM reloads in its own way.
    """
    start_reload(model)
    layers = {}
    for layer in model.modules():
        if layerwise.get_layerwise_info(layer).can_load():
            _borrow_from_kernel(layer)
            layers[layer] = layerwise.get_layer_tensors(layer)
    for tensor in (tensor for tensors in layers.values() for tensor in tensors.values()):
        tensor.weight_loader = layerwise._get_original_loader(tensor)
    try:
        yield {layer: layers[layer] for layer in layers if not is_deferred_attention_layer(layer)}
    finally:
        for layer in layers:
            layerwise._place_kernel_tensors(layer, info := layerwise.get_layerwise_info(layer))
            info.reset()
        if _HAS_RELOAD_MODES:
            reload.lifecycle._weight_update_active = False


def materialize(layer: torch.nn.Module) -> None:
    """During a reload, give memory to a layer's tensors in the checkpoint's format."""
    _borrow_from_kernel(layer)
    layerwise.materialize_layer(layer, layerwise.get_layerwise_info(layer))


def _borrow_from_kernel(layer: torch.nn.Module) -> None:
    """A tensor that the kernel reads in the same layout gets its memory, which saves a copy."""
    info = layerwise.get_layerwise_info(layer)
    live = info.kernel_tensors[0] | info.kernel_tensors[1]
    for name, meta in layerwise.get_layer_tensors(layer).items():
        if meta.is_meta and name in live and _layout(live[name]) == _layout(meta):
            tensor = live[name].data
            tensor.__class__, tensor.__dict__ = meta.__class__, meta.__dict__.copy()
            setattr(layer, name, tensor)


def convert(layer: torch.nn.Module) -> None:
    """End a layer's reload: convert its tensors, and put the results where its kernel reads."""
    layerwise._layerwise_process(layer, layerwise.get_layerwise_info(layer))


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()


def kv_memory(runner: Any) -> list[torch.Tensor]:
    """All of a model runner's KV cache that has memory behind it.

    0.36 reserves more addresses than it maps, and in some layouts a layer's view spans them all.
    """
    if not (cache := getattr(runner, "extensible_kv_cache", None)):
        return list(runner.kv_caches)
    return list(map(cache.buffer.segment_view, range(cache.buffer.num_segments)))


class Bf16MoEMethod(UnquantizedFusedMoEMethod):
    """Upstream's `_setup_kernel` runs the experts' post-load processing on the first load only.

    On a CPU that step packs the weights for the kernel, so after a reload the output is garbage.
    """

    def _setup_kernel(self, layer: RoutedExperts, w13: torch.Tensor, w2: torch.Tensor) -> None:
        reloading = self.moe_kernel is not None
        super()._setup_kernel(layer, w13, w2)
        if reloading:
            self.moe_kernel.fused_experts.process_weights_after_loading(layer)

    def apply(
        self,
        layer: RoutedExperts,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        *shared: Any,
        **named: Any,
    ) -> Any:
        """Under expert parallelism, the CPU's kernel takes every id for one of its own experts."""
        if layer.expert_map is not None and current_platform.is_cpu():
            own = layer.expert_map[topk_ids]  # -1 for another rank's
            topk_weights, topk_ids = topk_weights * (own >= 0), own.clamp(min=0).to(topk_ids)
        return super().apply(layer, x, topk_weights, topk_ids, *shared, **named)


def mend_bf16_experts() -> None:
    UnquantizedFusedMoEMethod.register_oot(Bf16MoEMethod)


class Fp8MoEMethod(Fp8PtpcOnlineMoEMethod):
    """Upstream's `_setup_kernel` builds a new kernel and quant config at every load.

    In 0.32 that frees CUTLASS's strides, which captured graphs still read. The first config holds
    the layer's own scales, which vLLM refreshes in place, and neither kernel reorders its weights.
    """

    def __init__(self, *, moe: FusedMoEConfig) -> None:
        if moe.has_bias:  # which CUTLASS ignores, and 0.32 would choose it all the same
            moe.moe_backend = "triton"
        super().__init__(moe=moe)

    def _setup_kernel(self, layer: RoutedExperts, *tensors: torch.Tensor, **named: Any) -> None:
        if self.moe_kernel is None:
            super()._setup_kernel(layer, *tensors, **named)
            return
        names = "w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale"
        for name, tensor in zip(names, tensors, strict=True):
            replace_parameter(layer, name, tensor)
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)


def mend_fp8_padding() -> None:
    """When 0.32 pads a layer for CUTLASS, it gives it a second loader, which fails an assertion.

    No reload would use that loader.
    """
    if not _HAS_RELOAD_MODES:
        cutlass: Any = import_module("vllm.model_executor.kernels.linear.scaled_mm.cutlass")
        cutlass.set_weight_attrs = lambda *_: None


def keep_lora_off_experts() -> None:
    """With LoRA on, vLLM moves every MoE to a kernel that takes adapters, and has none for CPUs.

    No option stops that. The fleet adapts no experts, so they keep their profile's kernel.
    """
    FusedMoEConfig.is_lora_enabled = property(lambda _: False, lambda *_: None)
    for wrapper in lora_layers.FusedMoEWithLoRA, lora_layers.FusedMoE3DWithLoRA:
        wrapper.can_replace_layer = staticmethod(lambda **_: False)


@cache
def leave_logprobs_undecoded() -> None:
    """vLLM decodes the token of each logprob by itself, on the loop that handles every output.

    We read only ids. `detokenize=False` would stop that, but also the text and the stop strings.
    """
    create = LogprobsProcessor.from_new_request
    LogprobsProcessor.from_new_request = staticmethod(
        lambda tokenizer, request: create(None, request)
    )


def run_ray_workers_on_cpus(worker: type) -> None:
    """vLLM's Ray executor finds each rank's bundle by its GPU, and always uses its own actor."""
    from vllm.v1.executor import ray_executor_v2  # it imports Ray

    current_platform.ray_device_key = "CPU"
    ray_executor_v2.RayWorkerProc = worker
