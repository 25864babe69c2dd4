"""The miniature's runner: upstream's, with a tail that needs no SM100."""

from typing import Any, NamedTuple

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.moe_output import UnfinalizedMoEOutput
from vllm.models.kimi_k3.nvidia.latent_moe_runner import LatentMoERunner

from fleet.miniature.experts import MiniatureExpertsMonolithic, finalize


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
