"""What the fleet adds to each vLLM worker: the calls that `Engine` makes around a load.

A worker imports this file before it builds its model. The last lines rely on that.
"""

import pickle
import sys
import time
from typing import Any

import torch
import xxhash
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.platforms import current_platform

from fleet.engine import continuing, lora, plugin, private
from fleet.engine.audit import Audit
from fleet.engine.audit.addresses import reachable_tensors
from fleet.engine.audit.sleep import KeptTensors, discard
from fleet.engine.audit.weights import LiveWeights
from fleet.engine.cpu import repairs
from fleet.engine.protocol import DROPPED, Purpose
from fleet.engine.transfer import StoreTransferEngine, StoreUpdateInfo
from fleet.profiles import PROFILES
from fleet.sync.manifest import pattern_of


class WorkerExtension:
    """vLLM mixes this into its worker class, hence the prefix on every name."""

    device: Any
    model_runner: Any
    weight_transfer_engine: StoreTransferEngine
    _fleet_asleep = False
    _fleet_kept: KeptTensors | None = None
    """While it sleeps, unless it is frozen."""
    _fleet_left_alone: frozenset[str] = frozenset()
    """The layers of which the last load carried nothing."""
    _fleet_woke = False
    """Whether it has slept since the last load."""

    def fleet_watch(
        self, profile: str, waive_deferral: bool, frozen: bool = False
    ) -> dict[str, Any]:
        """Begin the audit. Call it once the engine has warmed up and captured its graphs.

        A `frozen` engine never loads anything, so its loaders are not traced.
        """
        repairs.spare_generators_in_prefill(self.model_runner)
        repairs.count_logits_quickly(self.model_runner)
        continuing.count_for_penalties(self.model_runner)
        model, transfer = self.model_runner.get_model(), self.weight_transfer_engine
        self._fleet_profile, self._fleet_waived = PROFILES[profile], waive_deferral
        self._fleet_frozen = frozen
        self._fleet_audit = audit = Audit(model, self.device, self._fleet_profile)
        audit.addresses.before_load()
        skipped = [] if frozen else transfer.recording.skipped
        moved = [(*place, problem) for place, problem in audit.addresses.after_load()]
        self._fleet_live = LiveWeights(model, audit.addresses.tensors, self.model_runner.kv_caches)
        return self._fleet_report(moved) | {"elsewhere": [*filter(transfer.is_shared_out, skipped)]}

    def fleet_rank(self) -> tuple[str | None, int, list[str]]:
        """Its node if it is a Ray actor, the id of its share, and what it takes whole."""
        ray = sys.modules.get("ray")
        node = ray.get_runtime_context().get_node_id() if ray and ray.is_initialized() else None
        if self._fleet_frozen:
            return node, 0, []
        recording = self.weight_transfer_engine.recording
        share = xxhash.xxh3_64_intdigest(repr(recording.share()).encode())
        return node, share, sorted(set(map(pattern_of, recording.whole)))

    def fleet_share(self) -> bytes:
        transfer = self.weight_transfer_engine
        return pickle.dumps([] if self._fleet_frozen else transfer.recording.share())

    @torch.inference_mode()
    def fleet_renew(self) -> None:
        """Zero the KV cache. For a frozen engine that woke, this takes the place of a load."""
        # vLLM frees KV blocks and leaves their contents. Attention gives unused slots a weight of
        # zero, so a NaN that bad weights left there would outlive their rollback.
        for cache in private.kv_memory(self.model_runner):
            cache.zero_()
        self._fleet_asleep = False

    @torch.inference_mode()
    def fleet_before_load(self, purpose: str) -> None:
        self.fleet_renew()
        lora.remove_adapter(self.model_runner.get_model())
        self._fleet_audit.before_load()
        if purpose == Purpose.SURVEY:
            self._fleet_live.before_scrambled_load(self._fleet_audit.addresses.tensors)
        self._fleet_live.poison(self._fleet_audit.addresses.tensors)

    @torch.inference_mode()
    def fleet_after_load(self, purpose: str) -> dict[str, Any]:
        transfer, live = self.weight_transfer_engine, self._fleet_live
        transfer.install_adapter()
        left_alone = frozenset(transfer.left_alone())
        violations = self._fleet_audit.after_load(left_alone)
        tensors = self._fleet_audit.addresses.tensors
        intact = left_alone & self._fleet_left_alone if self._fleet_woke else left_alone
        self._fleet_left_alone, self._fleet_woke = left_alone, False
        stale = [*live.unwritten(tensors, intact)]
        if purpose == Purpose.SURVEY:
            stale += live.after_scrambled_load(tensors)
        live.commit(tensors)
        faults = transfer.faults() + [("conversion", fault) for fault in stale]
        if stale and left_alone != intact:
            faults.append((DROPPED, min(left_alone - intact)))
        if purpose == Purpose.RESTORE:
            faults += (("reload", fault) for fault in live.differences_from_cold())
        load = {"faults": faults, "received": transfer.received(), "to_pin": transfer.is_to_pin()}
        return self._fleet_report(violations) | load | {"checkpoint": transfer.checkpoint()}

    @torch.inference_mode()
    def fleet_load_adapter(self, update: dict[str, Any]) -> dict[str, Any]:
        """A whole load of an image that has only an adapter. The base weights are just summed."""
        transfer, addresses = self.weight_transfer_engine, self._fleet_audit.addresses
        self.fleet_renew()
        lora.remove_adapter(self.model_runner.get_model())
        addresses.before_load()
        transfer.receive_adapter(StoreUpdateInfo(**update))
        transfer.install_adapter()
        moved = [(*place, problem) for place, problem in addresses.after_load()]
        self._fleet_live.commit(addresses.tensors)
        load = {"faults": transfer.faults(), "received": transfer.received()}
        return self._fleet_report(moved) | load

    @torch.inference_mode()
    def fleet_sleep(self) -> None:
        """Call it before vLLM's own sleep, while the memory is still there."""
        self._fleet_asleep = True
        if self._fleet_frozen:  # vLLM keeps its weights in host memory
            return
        tensors = reachable_tensors(self.model_runner.get_model(), self.device)
        self._fleet_kept = KeptTensors(self._fleet_live.not_loaded(tensors, self._fleet_left_alone))
        if current_platform.is_cpu():
            discard(tensors.values())

    @torch.inference_mode()
    def fleet_wake(self) -> str | None:
        """Call it after vLLM's own, and then load. Gives what did not survive, if anything."""
        kept, self._fleet_kept, self._fleet_woke = self._fleet_kept, None, True
        assert kept
        kept.restore()
        return next(kept.lost(reachable_tensors(self.model_runner.get_model(), self.device)), None)

    def fleet_pin(self) -> None:
        self.weight_transfer_engine.pin()

    def fleet_check(self) -> tuple[str | None, float]:
        """Of all the weights, what has changed since the last load, and the seconds it took."""
        if self._fleet_asleep:  # a cancelled request may have left a check behind
            return None, 0
        if current_platform.is_cuda():
            torch.cuda.synchronize()  # or the step in progress would count as the check's time
        began = time.perf_counter()
        return next(self._fleet_live.damage(), None), time.perf_counter() - began

    def fleet_adaptable(self) -> list[str]:
        return lora.adaptable(self.model_runner.get_model())

    def fleet_ping(self) -> None:
        pass

    def _fleet_report(self, violations: list[tuple[str, str, str]]) -> dict[str, Any]:
        model = self.model_runner.get_model()
        own = self._fleet_profile.audit(model, sm100=on_sm100(), waived=self._fleet_waived)
        return {
            "kernels": self._fleet_audit.kernels(),
            "deferrals": list(map(vars, own.deferrals)),
            "violations": [*violations, *own.violations],
            "hardware": repairs.isa()
            if current_platform.is_cpu()
            else torch.cuda.get_device_name(),
            "weights": self._fleet_live.summary(),
        }


def on_sm100() -> bool:
    return bool(current_platform.is_cuda() and current_platform.is_device_capability_family(100))


WeightTransferEngineFactory.register_engine("fleet", StoreTransferEngine)
private.mend_bf16_experts()
private.keep_lora_off_experts()
repairs.leave_linear_layers_unpacked()
repairs.rotate_heads_as_rows()
repairs.reuse_activation_memory()
# vLLM finds plugins through entry points, and `ray job submit --working-dir` installs none.
plugin.register()
