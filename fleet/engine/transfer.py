"""The worker's side of vLLM's weight-transfer API. It loads its share from the node's store."""

import pickle
from collections.abc import Callable, Sequence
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
from vllm.model_executor.models.utils import (
    StageMissingLayer,
    WeightsMapper,
    get_spec_layer_idx_from_weight_name,
)
from vllm.platforms import current_platform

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
    part: int = 0
    parts: int = 1
    """A load is several updates, so that its progress shows. Only the first has an image."""


class StoreTransferEngine(WeightTransferEngine[StoreInitInfo, StoreUpdateInfo]):
    init_info_cls = StoreInitInfo
    update_info_cls = StoreUpdateInfo

    _layout: Layout
    _store: FromImage | None = None
    _source: FromImage | FromCheckpoint
    _factors: list[tuple[str, torch.Tensor]]
    _stale: Sequence[str] = ()

    def init_transfer_engine(self, init_info: StoreInitInfo) -> None:
        pass

    @cached_property
    def recording(self) -> Recording:
        """In the order and the dtypes of a publish. It cannot be made during an update."""
        stored = dict(read_headers(Path(self.model_config.model)))
        headers = {
            name: (shape, wire_dtype(dtype, shape))
            for name in sorted(stored, key=layer_order)
            for shape, dtype in [stored[name]]
        }
        with lora.unwrapped(self.model):
            return record(self.model, headers, self._may_skip())

    def start_weight_update(self) -> None:
        self._layers, self._loading = [*self.recording.layers], ExitStack()
        self._loading.enter_context(lora.unwrapped(self.model))
        private.start_reload(self.model)

    @torch.no_grad()
    def receive_weights(self, update_info: StoreUpdateInfo) -> None:
        """It never raises for wrong weights: an exception in one rank would cost the engine."""
        if not update_info.part:
            self._ledger, self._factors, self._source = Ledger(), [], self._open(update_info)
        layers, scrambled = self._layers, update_info.scrambled
        part, parts = update_info.part, update_info.parts
        with repairs.recycling(self.device):
            # By count and not by size, since ranks may convert a layer together.
            for layer in layers[len(layers) * part // parts : len(layers) * (part + 1) // parts]:
                self._load_layer(layer, scrambled)
            if part == parts - 1:
                self._load_the_rest(scrambled)

    def finish_weight_update(self) -> None:
        with self._loading, self._ledger:  # vLLM holds some layers back until now
            private.finish_reload(self.model, self.model_config, self.device)

    def receive_adapter(self, update_info: StoreUpdateInfo) -> None:
        """A whole load of an image that has no base weights. vLLM's update would undo the base."""
        self._ledger, self._source = Ledger(), self._open(update_info)
        self._read_factors(update_info.scrambled)

    def install_adapter(self) -> None:
        """The last load's, if it had one. Only now, since vLLM ends an update by dropping them."""
        if self._factors:
            with self._ledger:
                lora.install_adapter(self.model, self._factors)
        self._stale = lora.stale_layers(self.model, self._factors)

    def faults(self) -> list[tuple[str, str]]:
        """Each check that the last load failed, and what it found."""
        wrong = self._store.wrong if self._store else []
        found = first_of(
            wrong, "differs from what was sent", lambda cell: self._layout.name_of(cell)
        )
        stale = first_of(self._stale, "does not hold this version's adapter")
        faults = [("digests", fault) for fault in found] + self._ledger.faults()
        return faults + [("adapter", fault) for fault in stale]

    def checkpoint(self) -> list[tuple[str, str, int]]:
        """If the last load read the checkpoint, the sums of what it read."""
        read = self._source.sums if isinstance(self._source, FromCheckpoint) else []
        return [(name, "", total) for name, total in read]

    def is_to_pin(self) -> bool:
        return bool(self._store and not self._store.pinned and current_platform.is_cuda())

    def pin(self) -> None:
        if self._store and self.is_to_pin():
            self._store.pin()

    def left_alone(self) -> set[str]:
        """The layers of which the last load carried nothing, such as a vision tower's."""
        sources = self.recording.sources
        alone = {layer for layer in sources if self._source.names.isdisjoint(sources[layer])}
        return {name for name, layer in self.model.named_modules() if layer in alone}

    def received(self) -> int:
        """The bytes of the image that the last load read."""
        return self._store.received if self._store else 0

    def shutdown(self) -> None:
        self._store = None

    def _open(self, update: StoreUpdateInfo) -> FromImage | FromCheckpoint:
        if not update.paths:
            self._store = None
            return FromCheckpoint(self.recording, Path(self.model_config.model))
        if update.layout:
            self._layout = pickle.loads(update.layout)
        path = update.paths[self.parallel_config.rank]
        if not (self._store and self._store.image.is_of(path, self._layout)):
            self._store = FromImage(self.recording, MappedImage(path, self._layout))
        self._store.begin(np.frombuffer(update.sums, np.uint64))
        return self._store

    def _load_layer(self, layer: torch.nn.Module, scrambled: bool) -> None:
        """Fill it, and have vLLM convert it."""
        source, copies = self._source, self.recording.layers[layer]
        if names := [n for n in copies if any(copy.name in source.names for copy in copies[n])]:
            private.materialize(layer)
            source.fill(layer, {name: getattr(layer, name) for name in names})
            for name in names if scrambled else ():
                (data := getattr(layer, name).data).copy_(_scrambled(data))
            private.convert(layer)

    def _load_the_rest(self, scrambled: bool) -> None:
        """What goes to vLLM's loaders whole, and any adapter."""
        source = self._source
        rest: NamedTensors
        rest = ((n, source.tensor(n)) for n in self.recording.whole if n in source.names)
        if isinstance(source, FromImage):  # the checkpoint may hold what no model reads
            rest = self._ledger.receive(rest)
        with self._ledger:
            self.model.load_weights((n, _scrambled(t) if scrambled else t) for n, t in rest)
        self._read_factors(scrambled)

    def _read_factors(self, scrambled: bool) -> None:
        source, noise = self._source, torch.Generator().manual_seed(0)
        factors = [(name, source.tensor(name)) for name in filter(is_factor, source.names)]
        for _, factor in factors if scrambled else ():  # a young adapter's are too small to show
            factor.normal_(0, factor.shape[1] ** -0.5, generator=noise)
        self._factors = list(self._ledger.receive(factors))

    def _may_skip(self) -> Callable[[str], bool]:
        """Parts that vLLM did not build, as a tower or a draft head, and other ranks' experts."""
        modules = self.model.named_modules()
        absent = tuple(f"{name}." for name, part in modules if isinstance(part, StageMissingLayer))
        mapper = getattr(self.model, "hf_to_vllm_mapper", None) or WeightsMapper()
        return lambda name: (
            self.is_shared_out(name)
            or get_spec_layer_idx_from_weight_name(self.model_config.hf_text_config, name)
            is not None
            or all(m.startswith(absent) for m in mapper.apply_list([name]))
        )

    def is_shared_out(self, name: str) -> bool:
        """Under expert parallelism, an expert need only be read by some rank."""
        return bool(self.parallel_config.enable_expert_parallel) and ".experts." in name


def _scrambled(tensor: torch.Tensor) -> torch.Tensor:
    """Other values, and another magnitude for a quantizer's scales. Bytes are packed values."""
    if is_plain_float(tensor.dtype):
        return tensor.flip(-1).mul_(0.5)
    return tensor.view(torch.uint8).flip(-1).view(tensor.dtype) if tensor.itemsize == 1 else tensor
