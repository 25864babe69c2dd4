"""From a trainer's tensor names to the checkpoint's, by transformers' own conversions."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

from fleet.sync.checkpoint import NamedTensors, read_checkpoint
from fleet.sync.manifest import layer_of


class TransformersNaming:
    def __init__(self, folder: Path) -> None:
        stored = dict(read_checkpoint(folder))
        with torch.device("meta"):
            self._skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        self._stored = set(stored)
        self.tied: dict[str, str] = {}
        """Tensors that are another one under a second name, such as a tied output head."""
        for pair in self._skeleton.all_tied_weights_keys.items():
            alias, source = map(self._as_stored, pair)
            # Where a checkpoint holds both and they differ, vLLM ignores the config's tie.
            if alias not in stored or stored[alias].equal(stored[source]):
                self.tied[alias] = source
        ignored = self._skeleton._keys_to_ignore_on_load_unexpected or ()
        self._ignored = re.compile("|".join([r"rotary_emb\.inv_freq", *ignored]))
        held = self._skeleton.state_dict()
        self._held = set(map(self._as_stored, held))
        kept = self._skeleton._keep_in_fp32_modules_strict or ()
        wide = {name: t for name, t in held.items() if any(re.search(k, name) for k in kept)}
        self.fp32 = {name for name, _ in self.to_checkpoint(wide.items(), borrowed=False)}
        """Tensors that transformers holds in FP32 even in a BF16 model, such as some routers."""

    def is_weight(self, name: str) -> bool:
        """False for what checkpoints carry and the model does not load, such as cached masks."""
        return name in self._held or not self._ignored.search(name)

    def to_checkpoint(
        self, tensors: NamedTensors, *, borrowed: bool
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Convert a layer at a time, since a conversion may split or join a layer's tensors.

        Those that wait for the rest are copied if `borrowed`: pulling the next may overwrite them.
        """
        for _, layer in groupby(tensors, key=lambda item: layer_of(item[0])):
            foreign: dict[str, torch.Tensor] = {}
            for name, tensor in layer:
                if name in self._stored or name in self.tied:
                    yield name, tensor
                elif name in foreign:
                    raise ValueError(f"{name} was sent twice")
                else:
                    foreign[name] = tensor.clone() if borrowed else tensor
            if foreign:
                for name, tensor in revert_weight_conversion(self._skeleton, foreign).items():
                    yield self._as_stored(name), tensor

    def pack(self, name: str, rows: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        return [(name, rows)]

    def _as_stored(self, name: str) -> str:
        """Some checkpoints were saved from the base model, so they lack its prefix."""
        bare = name.removeprefix(f"{self._skeleton.base_model_prefix}.")
        return bare if bare in self._stored and name not in self._stored else name
