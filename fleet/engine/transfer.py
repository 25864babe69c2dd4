"""The worker's side of vLLM's weight-transfer API: it loads from the node's weight store."""

from dataclasses import dataclass

from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from fleet.engine import compat
from fleet.engine.tied_head import refresh_tied_heads
from fleet.weights.image import read_image
from fleet.weights.manifest import Manifest


@dataclass
class StoreInitInfo(WeightTransferInitInfo):
    """Empty: the store is on this node, so there is nothing to connect to."""


@dataclass
class StoreUpdateInfo(WeightTransferUpdateInfo):
    image: str
    manifest: Manifest


class StoreTransferEngine(WeightTransferEngine[StoreInitInfo, StoreUpdateInfo]):
    init_info_cls = StoreInitInfo
    update_info_cls = StoreUpdateInfo

    def init_transfer_engine(self, init_info: StoreInitInfo) -> None:
        pass

    def start_weight_update(self) -> None:
        compat.start_reload(self.model)

    def receive_weights(self, update_info: StoreUpdateInfo) -> None:
        self.model.load_weights(read_image(update_info.image, update_info.manifest))

    def finish_weight_update(self) -> None:
        compat.finish_reload(self.model, self.model_config, self.device)
        if self.device.type == "cpu":
            refresh_tied_heads(self.model)

    def shutdown(self) -> None:
        pass
