"""The vLLM workers of reload_ablation.py. The faulty variant lives here and nowhere in the product.

On a GPU, upstream's method and real CUDA graphs are used as they are. A CPU has neither, so both
sides there get a model of them: a kernel that owns each expert's global scale, as an NVFP4 kernel
does, and a captured path, which is a callable bound to the kernel at its first use.
"""

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.platforms import current_platform

from fleet.profiles.nvfp4 import codec, moe

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker


class CapturedMoEMethod(moe.Nvfp4MoEMethod):
    _captured = None

    def round_weights(self, layer):
        codec.dequantize(self.quantize(layer.w13_weight), out=layer.w13_weight)
        down = self.quantize(layer.w2_weight)
        self._fresh_scales = down.global_scales
        unscaled = down._replace(global_scales=torch.ones_like(down.global_scales))
        codec.dequantize(unscaled, out=layer.w2_weight)

    def process_weights_after_loading(self, layer):
        super().process_weights_after_loading(layer)
        if hasattr(self.moe_kernel, "down_scales"):
            self.moe_kernel.down_scales.copy_(self._fresh_scales)
        else:
            self.moe_kernel.down_scales = self._fresh_scales
        del self._fresh_scales

    def apply(self, layer, x, topk_weights, topk_ids, **others):
        if self._captured is None:
            scales, run = self.moe_kernel.down_scales, super().apply
            self._captured = lambda x, weights, ids, **others: run(
                layer, x, weights * scales[ids], ids, **others
            )
        return self._captured(x, topk_weights, topk_ids, **others)


class Keeping(PlatformWorker):
    """Builds each kernel once."""

    def load_model(self, *args, **kwargs):
        if current_platform.is_cpu():
            moe.Nvfp4MoEMethod = CapturedMoEMethod
        super().load_model(*args, **kwargs)


class Rebuilding(Keeping):
    """Drops each kernel before a reload, so that the method builds another."""

    def start_weight_update(self):
        for layer in self.get_model().modules():
            if isinstance(layer, RoutedExperts):
                self.release(layer.quant_method.moe_kernel)
                layer.quant_method.moe_kernel = None
        super().start_weight_update()

    def release(self, kernel):
        pass


class Poisoning(Rebuilding):
    """Also fills what the dropped kernel owned with NaN, as a debug allocator would."""

    def release(self, kernel):
        kernel.down_scales.fill_(torch.nan)
