"""When Kimi K3's tail should take unfinalized expert output, and do the top-k sum itself.

`fleet check` predicts these conditions from a config, and the audit reads them in each worker.
"""

from dataclasses import dataclass

from fleet.types import DeferralStatus

TRTLLM_MXFP4 = "TrtLlmMxfp4ExpertsMonolithic"
MINIATURE = "MiniatureExpertsMonolithic"
CAN_DEFER = {TRTLLM_MXFP4, "TrtLlmNvFp4ExpertsMonolithic", MINIATURE}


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
        return DeferralStatus(
            on=True, reason=f"{self.experts} at TP{self.ranks} passes every guard"
        )
