"""Decide at construction: what K3's runner chose, against what its experts and guards call for."""

from typing import Any

import torch

from fleet.deferral import Conditions
from fleet.types import DeferralStatus

DECISION = "moe_config.use_deferred_moe_finalize"


def is_latent_runner(module: torch.nn.Module) -> bool:
    return hasattr(module, "enable_k3_latent_moe_tail_fusion")


def audit_deferral(runner: Any, *, sm100: bool) -> tuple[DeferralStatus, list[tuple[str, str]]]:
    """What the runner does, and each attribute that is wrong, with its problem."""
    moe, expected = runner.moe_config, _conditions(runner, sm100).verdict()
    tail = getattr(runner, "_k3_latent_moe_tail_op", None)
    on = bool(tail and moe.use_deferred_moe_finalize and runner._use_fused_path())
    if on != expected.on:
        problem = f"is {'on' if on else 'off'}, although {expected.reason}"
        return DeferralStatus(on=on, reason=f"it {problem}"), [(DECISION, problem)]
    if tail and on and (warmed := tail.contract.experts_per_token) != moe.experts_per_token:
        problem = f"was warmed up for top-{warmed}, not top-{moe.experts_per_token}"
        return expected, [("_k3_latent_moe_tail_op", problem)]
    return expected, []


def _conditions(runner: Any, sm100: bool) -> Conditions:
    moe, experts = runner.moe_config, getattr(runner._quant_method, "experts_cls", None)
    # On Blackwell, K3 gives this layer a low-latency subclass of the unquantized method.
    up_projection = type(runner.routed_output_transform.up_proj.quant_method).__mro__
    return Conditions(
        experts=getattr(experts, "__name__", "none"),
        ranks=moe.tp_size,
        sm100=sm100,
        other_parallelism=max(moe.dp_size, moe.ep_size, moe.pcp_size, moe.sp_size) > 1,
        shared_experts=runner.shared_experts is not None,
        reduced_output=runner._fused_output_is_reduced,
        quantized_up_projection=all(c.__name__ != "UnquantizedLinearMethod" for c in up_projection),
        padded=moe.hidden_dim != moe.hidden_dim_unpadded,
    )
