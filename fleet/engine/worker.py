"""What the fleet adds to each vLLM worker: the calls that `Engine` makes, and the load of weights.

A worker imports this file before it builds its model. The last lines rely on that.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.models.utils import StageMissingLayer, WeightsMapper
from vllm.platforms import current_platform

from fleet.engine import lora, plugin, private
from fleet.engine.audit import Audit
from fleet.engine.audit.ledger import Ledger
from fleet.engine.cpu import repairs
from fleet.engine.protocol import Image
from fleet.profiles import PROFILES
from fleet.sync.adapter import is_factor
from fleet.sync.checklist import is_plain_float, wire_dtype
from fleet.sync.checkpoint import read_checkpoint
from fleet.sync.image import read_image
from fleet.sync.manifest import layer_order


class WorkerExtension:
    """vLLM mixes this into its worker class, hence the prefix on every name."""

    device: Any
    model_runner: Any
    weight_transfer_engine: "StoreTransferEngine"

    def fleet_watch(self, profile: str, waive_deferral: bool) -> dict[str, Any]:
        """Begin the audit. Call it once the engine has warmed up and captured its graphs."""
        repairs.spare_generators_in_prefill(self.model_runner)
        self._fleet_profile, self._fleet_waived = PROFILES[profile], waive_deferral
        self._fleet_audit = Audit(self.model_runner.get_model(), self.device, self._fleet_profile)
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
        return report | self.weight_transfer_engine.report()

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
        }


@dataclass
class StoreInitInfo(WeightTransferInitInfo):
    """Empty: the store is on this node, so there is nothing to connect to."""


@dataclass
class StoreUpdateInfo(Image, WeightTransferUpdateInfo):
    """Without `paths`, it stands for the checkpoint that the engine started from."""


class StoreTransferEngine(WeightTransferEngine[StoreInitInfo, StoreUpdateInfo]):
    """The worker's side of vLLM's weight-transfer API. It loads from the node's weight store."""

    init_info_cls = StoreInitInfo
    update_info_cls = StoreUpdateInfo

    def init_transfer_engine(self, init_info: StoreInitInfo) -> None:
        repairs.speed_up_fallbacks(self.model, self.device)

    def start_weight_update(self) -> None:
        self._loading = ExitStack()
        self._loading.enter_context(lora.unwrapped(self.model))
        private.start_reload(self.model)

    def receive_weights(self, update_info: StoreUpdateInfo) -> None:
        self._ledger = Ledger(update_info.digests)
        self._factors: list[tuple[str, torch.Tensor]] = []
        tensors = self._from_store(update_info) if update_info.paths else self._from_checkpoint()
        if update_info.scrambled:
            tensors = ((name, _scrambled(tensor)) for name, tensor in tensors)
        with self._ledger, repairs.recycling(self.device):
            self.model.load_weights(tensors)

    def finish_weight_update(self) -> None:
        with self._loading:
            with self._ledger:  # vLLM holds some layers back until now
                private.finish_reload(self.model, self.model_config, self.device)
            repairs.mend_after_load(self.model, self.device)

    def install_adapter(self) -> None:
        """The last load's, if it had one. Only now, since vLLM ends an update by dropping them."""
        if self._factors:
            with self._ledger:
                lora.install_adapter(self.model, self._factors)

    def report(self) -> dict[str, Any]:
        """Of the last load. Under expert parallel, an expert need only be read by some rank."""
        shared_out = self.parallel_config.enable_expert_parallel
        unread = self._ledger.unread()
        elsewhere = {name for name in unread if shared_out and ".experts." in name}
        optional = elsewhere | self._left_out(unread)
        return {"faults": self._ledger.faults(optional.__contains__), "elsewhere": [*elsewhere]}

    def _from_store(self, update: StoreUpdateInfo) -> Iterator[tuple[str, torch.Tensor]]:
        path, *others = update.paths.values()
        if others:  # then this worker is an actor of vLLM's Ray executor
            import ray

            path = update.paths[ray.get_runtime_context().get_node_id()]
        for name, tensor in self._ledger.receive(read_image(path, update.manifest)):
            if is_factor(name):
                self._factors.append((name, tensor))
            else:
                yield name, tensor

    def _from_checkpoint(self) -> Iterator[tuple[str, torch.Tensor]]:
        """In the order and the dtypes of a publish, so that it proves what a publish would do."""
        stored = dict(read_checkpoint(Path(self.model_config.model)))
        for name in sorted(stored, key=layer_order):
            tensor = stored.pop(name)
            yield name, tensor.to(wire_dtype(tensor.dtype, tensor.shape))

    def _left_out(self, names: list[str]) -> set[str]:
        """Those of parts that vLLM did not build, as a vision tower under language_model_only."""
        modules = self.model.named_modules()
        absent = tuple(f"{name}." for name, part in modules if isinstance(part, StageMissingLayer))
        mapper = getattr(self.model, "hf_to_vllm_mapper", None) or WeightsMapper()
        return {n for n in names if all(m.startswith(absent) for m in mapper.apply_list([n]))}

    def shutdown(self) -> None:
        pass


def _scrambled(tensor: torch.Tensor) -> torch.Tensor:
    """Other values, and another magnitude for a quantizer's scales. uint8 holds packed values."""
    if is_plain_float(tensor.dtype):
        return tensor.flip(-1).mul_(0.5)
    return tensor.flip(-1) if tensor.dtype == torch.uint8 else tensor


def on_sm100() -> bool:
    return bool(current_platform.is_cuda() and current_platform.is_device_capability_family(100))


WeightTransferEngineFactory.register_engine("fleet", __name__, StoreTransferEngine.__name__)
private.mend_bf16_experts()
private.keep_lora_off_experts()
# vLLM finds plugins through entry points, and `ray job submit --working-dir` installs none.
plugin.register()
