"""Methods for hardware without a format's kernels: each load rounds to it, and decodes to BF16.

The scales are then part of the weights, so a kernel keeps nothing that could go stale.
"""

from abc import abstractmethod

from vllm.model_executor.layers.fused_moe import RoutedExperts

from fleet.engine.private import Bf16MoEMethod


class RoundedMoEMethod(Bf16MoEMethod):
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        moe = self.moe
        if moe.intermediate_size_per_partition != moe.intermediate_size_per_partition_unpadded:
            raise ValueError("this experts kernel pads its weights; set engine.moe_backend=triton")
        self.round_weights(layer)
        super().process_weights_after_loading(layer)

    @abstractmethod
    def round_weights(self, layer: RoutedExperts) -> None:
        """In place."""
