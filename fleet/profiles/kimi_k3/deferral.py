"""Deferred finalization: K3's fused tail takes each expert's output, and does the top-k sum itself.

vLLM decides on it when it constructs a layer, and falls back on a slower path without a word.
`fleet check` predicts the decision from a config, and the audit checks it in each worker.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fleet.models.shape import Shape
from fleet.profiles import Audited
from fleet.types import DeferralStatus

if TYPE_CHECKING:
    import torch

TRTLLM_MXFP4 = "TrtLlmMxfp4ExpertsMonolithic"
MINIATURE = "MiniatureExpertsMonolithic"
CAN_DEFER = {TRTLLM_MXFP4, "TrtLlmNvFp4ExpertsMonolithic", MINIATURE}
TRTLLM_HIDDEN_TILE = 256
DECISION = "moe_config.use_deferred_moe_finalize"


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """Upstream also needs a symmetric-memory fabric, which ranks on one node always have."""

    experts: str
    """The class that was selected at construction."""
    ranks: int
    sm100: bool
    other_parallelism: bool = False
    shared_experts: bool = True
    reduced_output: bool = False
    quantized_up_projection: bool = False
    padded: bool = False

    def verdict(self) -> DeferralStatus:
        guards = {
            f"the experts ({self.experts}) always finalize": self.experts not in CAN_DEFER,
            "the fused tail needs an SM100 GPU": not (self.sm100 or self.experts == MINIATURE),
            "expert, data, context or sequence parallelism is on": self.other_parallelism,
            f"the fused tail needs TP 8 or 16, not {self.ranks}": self.ranks not in (8, 16),
            "the model has no shared experts": not self.shared_experts,
            "the kernel reduces its own output": self.reduced_output,
            "the up-projection is quantized": self.quantized_up_projection,
            "the kernel pads the hidden size": self.padded,
        }
        if stopped_by := [guard for guard, stops in guards.items() if stops]:
            return DeferralStatus(on=False, reason=stopped_by[0])
        passed = f"{self.experts} at TP{self.ranks} passes every guard"
        return DeferralStatus(on=True, reason=passed)


def predict(shape: Shape, engine: Mapping[str, Any], *, miniature: bool) -> DeferralStatus:
    """What an engine with these arguments will decide. The real model is taken to be on SM100."""
    backend = engine.get("kernel_config", {}).get("moe_backend", "auto")
    if engine.get("moe_backend", "auto") != "auto":
        backend = engine["moe_backend"]
    backend = backend.lower().replace("-", "_")  # as vLLM reads it
    experts = TRTLLM_MXFP4 if backend in ("auto", "flashinfer_trtllm") else backend
    return Conditions(
        experts=MINIATURE if miniature else experts,
        ranks=engine["tensor_parallel_size"],
        sm100=True,
        other_parallelism=engine.get("enable_expert_parallel", False),
        shared_experts=shape.shared_experts > 0,
        padded=not miniature and shape.latent % TRTLLM_HIDDEN_TILE > 0,
    ).verdict()


def audit(model: "torch.nn.Module", *, sm100: bool, waived: bool) -> Audited:
    """Only being off can be waived, since that costs speed and nothing else."""
    violations, chosen = [], []
    for name, module in model.named_modules():
        if hasattr(module, "enable_k3_latent_moe_tail_fusion"):
            status, problems = _audit_runner(module, sm100)
            chosen.append(status)
            violations += [(name, *problem) for problem in problems if status.on or not waived]
    return Audited(violations, chosen)


def _audit_runner(runner: Any, sm100: bool) -> tuple[DeferralStatus, list[tuple[str, str]]]:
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
