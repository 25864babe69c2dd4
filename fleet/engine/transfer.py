"""The worker's side of vLLM's weight-transfer API: it loads from the node's weight store."""

from dataclasses import dataclass
from pathlib import Path

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from fleet.engine import compat
from fleet.engine.ledger import Ledger
from fleet.engine.tied_head import refresh_tied_heads
from fleet.weights.checkpoint import read_checkpoint
from fleet.weights.digests import Digests
from fleet.weights.image import read_image
from fleet.weights.manifest import Manifest, layer_order


@dataclass
class StoreInitInfo(WeightTransferInitInfo):
    """Empty: the store is on this node, so there is nothing to connect to."""


@dataclass
class StoreUpdateInfo(WeightTransferUpdateInfo):
    path: str | None
    """None for the checkpoint that the engine started from."""
    manifest: Manifest
    digests: Digests


class StoreTransferEngine(WeightTransferEngine[StoreInitInfo, StoreUpdateInfo]):
    init_info_cls = StoreInitInfo
    update_info_cls = StoreUpdateInfo

    def init_transfer_engine(self, init_info: StoreInitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        compat.start_reload(self.model)

    def receive_weights(self, update_info: StoreUpdateInfo) -> None:
        self._ledger = Ledger(update_info.digests)
        if update_info.path is None:
            stored = dict(read_checkpoint(Path(self.model_config.model)))
            self.model.load_weights(
                (name, stored[name]) for name in sorted(stored, key=layer_order)
            )
            return
        tensors = self._ledger.receive(read_image(update_info.path, update_info.manifest))
        with self._ledger:
            self.model.load_weights(tensors)

    def finish_weight_update(self) -> None:
        with self._ledger:  # vLLM holds some layers back until now
            compat.finish_reload(self.model, self.model_config, self.device)
        if self.device.type == "cpu":
            refresh_tied_heads(self.model)

    def faults(self) -> list[tuple[str, str]]:
        """Of the last load. Under expert parallel, a rank has no use for the others' experts."""
        shared_out = self.parallel_config.enable_expert_parallel
        return self._ledger.faults(optional=lambda name: shared_out and ".experts." in name)

    def shutdown(self) -> None:
        pass
