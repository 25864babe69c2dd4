"""The worker's side of vLLM's weight-transfer API. It loads its share from the node's store."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.models.utils import StageMissingLayer, WeightsMapper

from fleet.engine import lora, private
from fleet.engine.audit.ledger import Ledger, first_of
from fleet.engine.cpu import repairs
from fleet.engine.recording import record
from fleet.engine.replay import FromCheckpoint, FromImage, Recording
from fleet.sync.adapter import is_factor
from fleet.sync.checklist import is_plain_float, wire_dtype
from fleet.sync.checkpoint import NamedTensors, read_headers
from fleet.sync.image import MappedImage
from fleet.sync.layout import Layout
from fleet.sync.manifest import layer_order


@dataclass
class StoreInitInfo(WeightTransferInitInfo):
    """Empty: the store is on this node, so there is nothing to connect to."""


@dataclass
class StoreUpdateInfo(WeightTransferUpdateInfo):
    """An Image, as vLLM can carry it. Without paths, the checkpoint that the engine started on."""

    paths: list[str] | None = None
    """By rank."""
    sums: bytes = b""
    layout: bytes | None = None
    """Pickled. None if it is the last update's."""
    scrambled: bool = False


class StoreTransferEngine(WeightTransferEngine[StoreInitInfo, StoreUpdateInfo]):
    init_info_cls = StoreInitInfo
    update_info_cls = StoreUpdateInfo

    _layout: Layout
    _store: FromImage | None = None
    _factors: list[tuple[str, torch.Tensor]]

    def init_transfer_engine(self, init_info: StoreInitInfo) -> None:
        pass

    @cached_property
    def recording(self) -> Recording:
        """In the order and the dtypes of a publish. The engine's start asks for it first, since it
        cannot be made during an update.
        """
        stored = dict(read_headers(Path(self.model_config.model)))
        headers = {
            name: (shape, wire_dtype(dtype, shape))
            for name in sorted(stored, key=layer_order)
            for shape, dtype in [stored[name]]
        }
        with lora.unwrapped(self.model):
            return record(self.model, headers, self._may_skip())

    def start_weight_update(self) -> None:
        self._loading = ExitStack()
        self._loading.enter_context(lora.unwrapped(self.model))
        private.start_reload(self.model)

    @torch.no_grad()
    def receive_weights(self, update_info: StoreUpdateInfo) -> None:
        """It never raises for wrong weights: an exception in one rank would cost the engine."""
        self._ledger, self._factors = Ledger(), []
        if not update_info.paths:
            self._store = None
            folder = Path(self.model_config.model)
            return self._load(FromCheckpoint(self.recording, folder), update_info.scrambled)
        if update_info.layout:
            self._layout = pickle.loads(update_info.layout)
        path, store = update_info.paths[self.parallel_config.rank], self._store
        if not (store and store.image.is_of(path, self._layout)):
            store = FromImage(self.recording, MappedImage(path, self._layout))
        fresh, self._store = store is not self._store, store
        store.begin(np.frombuffer(update_info.sums, np.uint64))
        self._load(store, update_info.scrambled)
        factors = ((name, store.tensor(name)) for name in filter(is_factor, store.names))
        self._factors = list(self._ledger.receive(factors))
        if fresh and self.device.type == "cuda":
            store.pin()

    def finish_weight_update(self) -> None:
        with self._loading, self._ledger:  # vLLM holds some layers back until now
            private.finish_reload(self.model, self.model_config, self.device)

    def install_adapter(self) -> None:
        """The last load's, if it had one. Only now, since vLLM ends an update by dropping them."""
        if self._factors:
            with self._ledger:
                lora.install_adapter(self.model, self._factors)

    def faults(self) -> list[tuple[str, str]]:
        """Each check that the last load failed, and what it found."""
        faults = self._ledger.faults()
        if self._store and (wrong := self._store.wrong):
            names = [self._layout.name_of(wrong[0])] * len(wrong)
            faults[:0] = (("digests", one) for one in first_of(names, "differs from what was sent"))
        return faults

    def left_alone(self) -> set[str]:
        """The layers of which the last load carried nothing, such as a vision tower's."""
        sources = self.recording.sources
        alone = {layer for layer in sources if self._carried.isdisjoint(sources[layer])}
        return {name for name, layer in self.model.named_modules() if layer in alone}

    def received(self) -> int:
        """The bytes of the image that the last load read."""
        return self._store.received if self._store else 0

    def shutdown(self) -> None:
        self._store = None

    def _load(self, source: FromImage | FromCheckpoint, scrambled: bool) -> None:
        """A layer at a time: fill it, and have vLLM convert it. The rest go to vLLM's loaders."""
        self._carried = source.names
        with repairs.recycling(self.device):
            for layer, copies in self.recording.layers.items():
                if names := [n for n in copies if any(c.name in source.names for c in copies[n])]:
                    private.materialize(layer)
                    source.fill(layer, {name: getattr(layer, name) for name in names})
                    for name in names if scrambled else ():
                        (data := getattr(layer, name).data).copy_(_scrambled(data))
                    private.convert(layer)
            rest: NamedTensors
            rest = ((n, source.tensor(n)) for n in self.recording.whole if n in source.names)
            if isinstance(source, FromImage):  # the checkpoint may hold what no model reads
                rest = self._ledger.receive(rest)
            with self._ledger:
                self.model.load_weights((n, _scrambled(t) if scrambled else t) for n, t in rest)

    def _may_skip(self) -> Callable[[str], bool]:
        """Parts that vLLM did not build, such as a vision tower, and other ranks' experts."""
        modules = self.model.named_modules()
        absent = tuple(f"{name}." for name, part in modules if isinstance(part, StageMissingLayer))
        mapper = getattr(self.model, "hf_to_vllm_mapper", None) or WeightsMapper()
        return lambda name: (
            self.is_shared_out(name) or all(m.startswith(absent) for m in mapper.apply_list([name]))
        )

    def is_shared_out(self, name: str) -> bool:
        """Under expert parallelism, an expert need only be read by some rank."""
        return bool(self.parallel_config.enable_expert_parallel) and ".experts." in name


def _scrambled(tensor: torch.Tensor) -> torch.Tensor:
    """Other values, and another magnitude for a quantizer's scales. Bytes are packed values."""
    if is_plain_float(tensor.dtype):
        return tensor.flip(-1).mul_(0.5)
    return tensor.view(torch.uint8).flip(-1).view(tensor.dtype) if tensor.itemsize == 1 else tensor
