"""What the fleet adds to each vLLM worker."""

from typing import Any

from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from fleet.engine import plugin
from fleet.engine.lifecycle.audit import Audit
from fleet.engine.moe import Bf16MoEMethod

# `ray job submit --working-dir` installs no entry points. A worker always imports this module,
# and does so before it loads its model.
plugin.register()
# Here and not in the plugin, which would change every engine in the environment.
UnquantizedFusedMoEMethod.register_oot(Bf16MoEMethod)


class WorkerExtension:
    """vLLM mixes this into its worker class, hence the prefix on every name."""

    device: Any
    model_runner: Any

    def fleet_watch(self) -> dict[str, Any]:
        """Call once the engine has warmed up and captured its graphs."""
        self._fleet_audit = Audit(self.model_runner.get_model(), self.device)
        return {"kernels": self._fleet_audit.kernels(), "violations": []}

    def fleet_before_load(self) -> None:
        self._fleet_audit.before_load()

    def fleet_after_load(self) -> dict[str, Any]:
        violations = self._fleet_audit.after_load()
        return {"kernels": self._fleet_audit.kernels(), "violations": violations}
