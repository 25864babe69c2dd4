"""The worker's side of vLLM's weight-transfer API: it loads from the node's weight store."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.models.utils import StageMissingLayer, WeightsMapper

from fleet.engine import compat, lora
from fleet.engine.cpu_linears import mend_after_load, speed_up_fallbacks
from fleet.engine.cpu_memory import recycling
from fleet.engine.ledger import Ledger
from fleet.sync.adapter import is_factor
from fleet.sync.checklist import is_plain_float, wire_dtype
from fleet.sync.checkpoint import read_checkpoint
from fleet.sync.digests import Digests
from fleet.sync.image import read_image
from fleet.sync.manifest import Manifest, layer_order


@dataclass
class StoreInitInfo(WeightTransferInitInfo):
    """Empty: the store is on this node, so there is nothing to connect to."""


@dataclass
class StoreUpdateInfo(WeightTransferUpdateInfo):
    paths: dict[str, str]
    """By node. Empty for the checkpoint that the engine started from."""
    manifest: Manifest
    digests: Digests
    scrambled: bool = False


class StoreTransferEngine(WeightTransferEngine[StoreInitInfo, StoreUpdateInfo]):
    init_info_cls = StoreInitInfo
    update_info_cls = StoreUpdateInfo

    def init_transfer_engine(self, init_info: StoreInitInfo) -> None:
        speed_up_fallbacks(self.model, self.device)

    def start_weight_update(self) -> None:
        self._loading = ExitStack()
        self._loading.enter_context(lora.unwrapped(self.model))
        compat.start_reload(self.model)

    def receive_weights(self, update_info: StoreUpdateInfo) -> None:
        self._ledger = Ledger(update_info.digests)
        self._factors: list[tuple[str, torch.Tensor]] = []
        tensors = self._from_store(update_info) if update_info.paths else self._from_checkpoint()
        if update_info.scrambled:
            tensors = ((name, _scrambled(tensor)) for name, tensor in tensors)
        with self._ledger, recycling(self.device):
            self.model.load_weights(tensors)

    def finish_weight_update(self) -> None:
        with self._loading:
            with self._ledger:  # vLLM holds some layers back until now
                compat.finish_reload(self.model, self.model_config, self.device)
            mend_after_load(self.model, self.device)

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
        if others:  # then this worker is a Ray actor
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
