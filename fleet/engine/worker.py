"""What the fleet adds to each vLLM worker."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from fleet.engine import lora, plugin
from fleet.engine.cpu_seeds import spare_generators_in_prefill
from fleet.engine.hardware import on_sm100
from fleet.engine.lifecycle.audit import Audit
from fleet.engine.moe import Bf16MoEMethod

# `ray job submit --working-dir` installs no entry points. A worker always imports this module,
# and does so before it loads its model.
plugin.register()
# Here and not in the plugin, which would change every engine in the environment.
UnquantizedFusedMoEMethod.register_oot(Bf16MoEMethod)
lora.leave_experts_alone()


class WorkerExtension:
    """vLLM mixes this into its worker class, hence the prefix on every name."""

    device: Any
    model_runner: Any
    weight_transfer_engine: Any

    def fleet_watch(self, waive_deferral: bool) -> dict[str, Any]:
        """Call once the engine has warmed up and captured its graphs."""
        spare_generators_in_prefill(self.model_runner)
        self._fleet_audit = Audit(self.model_runner.get_model(), self.device)
        self._fleet_waived = waive_deferral
        return self._fleet_report([])

    @torch.inference_mode()
    def fleet_before_load(self) -> None:
        # vLLM frees KV blocks and leaves their contents. Attention gives unused slots a weight of
        # zero, so a NaN that bad weights left there would outlive their rollback.
        for cache in self.model_runner.kv_caches:
            cache.zero_()
        lora.remove_adapter(self.model_runner.get_model())
        self._fleet_audit.before_load()

    @torch.inference_mode()
    def fleet_after_load(self) -> dict[str, Any]:
        self.weight_transfer_engine.install_adapter()
        report = self._fleet_report(self._fleet_audit.after_load())
        return report | dict(self.weight_transfer_engine.report())

    def fleet_adaptable(self) -> list[str]:
        return lora.adaptable(self.model_runner.get_model())

    def fleet_ping(self) -> None:
        pass

    def _fleet_report(self, violations: list[tuple[str, str, str]]) -> dict[str, Any]:
        deferrals, wrong = self._fleet_audit.deferral(sm100=on_sm100(), waived=self._fleet_waived)
        return {
            "kernels": self._fleet_audit.kernels(),
            "deferrals": list(map(vars, deferrals)),
            "violations": violations + wrong,
        }
