"""From a trainer's tensor names to the checkpoint's, by transformers' own conversions.

Checkpoints of one family differ in their names, and transformers takes them all. So the names are
first followed in that direction, as it would load them, and the way back is the one that was taken.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from fleet.models.architecture import model_class
from fleet.profiles import Naming
from fleet.sync.checkpoint import NamedTensors, read_checkpoint
from fleet.sync.manifest import layer_of, layer_order

# What transformers passes over in any checkpoint, and the usual name of a draft head.
IGNORED = [r"rotary_emb\.inv_freq", r"(^|\.)mtp"]


def naming_of(folder: Path, trust_remote_code: bool) -> Naming:
    """transformers' own class comes first, since only that has conversions."""
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") in CONFIG_MAPPING:
        return TransformersNaming(folder)
    has_own_code = trust_remote_code and "AutoConfig" in config.get("auto_map", ())
    return TransformersNaming(folder, trust_remote_code) if has_own_code else CheckpointNaming()


class CheckpointNaming:
    """For a model that transformers cannot build. Its trainer must use the checkpoint's names."""

    def __init__(self) -> None:
        self.tied, self.fp32 = dict[str, str](), set[str]()

    def is_weight(self, name: str) -> bool:
        return not re.search("|".join(IGNORED), name)

    def is_optional(self, name: str) -> bool:
        return not self.is_weight(name)

    def to_checkpoint(
        self, tensors: NamedTensors, *, borrowed: bool
    ) -> Iterator[tuple[str, torch.Tensor]]:
        return iter(tensors)

    def pack(self, name: str, rows: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        return [(name, rows)]


class TransformersNaming:
    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        stored, trust = dict(read_checkpoint(folder)), {"trust_remote_code": trust_remote_code}
        config = AutoConfig.from_pretrained(folder, **trust)
        with torch.device("meta"):
            self._skeleton = skeleton = model_class(config).from_config(config, **trust)
        self._held = held = skeleton.state_dict()
        self._known = held.keys() | dict(skeleton.named_buffers())
        self._shapes = {name: tensor.shape for name, tensor in stored.items()}
        self._stored_as: dict[str, str] = {}
        """The checkpoint's name, by the one that it has after renaming and before any joining."""
        self._plain: set[str] = set()
        """The model's tensors that are the checkpoint's under another name, and no more."""
        own = self._follow_loading(sorted(stored, key=layer_order))
        self._paths = _language_model_paths(skeleton)

        self.tied: dict[str, str] = {}
        """Tensors that are another one under a second name, such as a tied output head."""
        for pair in skeleton.all_tied_weights_keys.items():
            alias, source = map(self._as_stored, pair)
            # Where a checkpoint holds both and they differ, vLLM ignores the config's tie.
            if alias not in stored or stored[alias].equal(stored[source]):
                self.tied[alias] = source

        ignored = skeleton._keys_to_ignore_on_load_unexpected or ()
        self._ignored = re.compile("|".join([*IGNORED, *ignored]))
        loaded = {name for name in stored if own[name] in held}
        buffers = {self._as_stored(name) for name, _ in skeleton.named_buffers()}
        self._weights = loaded | (set(map(self._as_stored, held)) - buffers)
        self._unloaded = buffers | _past_the_last_layer(skeleton, own)
        language = tuple(self._paths.values())
        self._towers = {name for name in loaded if language and not own[name].startswith(language)}

        kept = skeleton._keep_in_fp32_modules_strict or ()
        wide = {name: t for name, t in held.items() if any(re.search(k, name) for k in kept)}
        self.fp32 = {name for name, _ in self.to_checkpoint(wide.items(), borrowed=False)}
        """Tensors that transformers holds in FP32 even in a BF16 model, such as some routers."""

    def is_weight(self, name: str) -> bool:
        """False for a draft head, and for a buffer that only the checkpoint or the model has."""
        return name in self._weights or not (name in self._unloaded or self._ignored.search(name))

    def is_optional(self, name: str) -> bool:
        """True for a tensor of the checkpoint that a trainer of its language model lacks."""
        return name in self._towers or not self.is_weight(name)

    def to_checkpoint(
        self, tensors: NamedTensors, *, borrowed: bool
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Convert a layer at a time, since a conversion may split or join a layer's tensors.

        Those that wait for the rest are copied if `borrowed`: pulling the next may overwrite them.
        """
        for _, layer in groupby(tensors, key=lambda item: layer_of(item[0])):
            foreign: dict[str, torch.Tensor] = {}
            for name, tensor in layer:
                if tensor.shape == self._shapes.get(name):
                    yield name, tensor
                elif (own := self._as_held(name)) in self._plain or own in self.tied:
                    yield self._as_stored(own), tensor
                elif own in foreign:
                    raise ValueError(f"{name} was sent twice")
                else:
                    foreign[own] = tensor.clone() if borrowed else tensor
            if foreign:
                for name, tensor in revert_weight_conversion(self._skeleton, foreign).items():
                    yield self._oriented(self._as_stored(name), tensor)

    def pack(self, name: str, rows: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
        return [(name, rows)]

    def _follow_loading(self, names: Iterable[str]) -> dict[str, str]:
        """Gives the model's name for each of the checkpoint's, and notes the way back."""
        steps = get_model_conversion_mapping(self._skeleton)
        renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        converters = [step for step in steps if isinstance(step, WeightConverter)]
        model, own = (self._skeleton.base_model_prefix, self._held), {}
        for name in names:
            renamed, _ = rename_source_key(name, renamings, [])
            own[name], pattern = rename_source_key(renamed, [], converters, *model)
            if own[name] not in self._held and name in self._held:
                own[name], pattern = name, None
            if not pattern:
                self._plain.add(own[name])
            self._stored_as[renamed if pattern else own[name]] = name
        # As `from_pretrained` leaves it for saving, but for the renamings, which do not all revert.
        self._skeleton._weight_conversions = [one for one in converters if one.was_used()]
        return own

    def _as_held(self, name: str) -> str:
        """A trainer may hold only the language model, whose names lack its path in the whole."""
        first, dot, rest = name.partition(".")
        whole = self._paths.get(first + dot, first + dot) + rest
        return whole if name not in self._held and whole in self._known else name

    def _as_stored(self, name: str) -> str:
        """Some checkpoints were saved from the base model, so they lack its prefix."""
        bare = name.removeprefix(f"{self._skeleton.base_model_prefix}.")
        return self._stored_as.get(name) or self._stored_as.get(bare, name)

    def _oriented(self, name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
        """transformers transposes some experts only if their shape asks for it, and never back."""
        shape = self._shapes.get(name)
        flipped = tensor.ndim == 3 and tensor.shape != shape and tensor.mT.shape == shape
        return name, tensor.mT if flipped else tensor


def _language_model_paths(model: Any) -> dict[str, str]:
    """Where its parts lie in the whole, by their prefixes in a text model. Empty for one."""
    if model.config.get_text_config() is model.config:
        return {}
    paths = {module: f"{path}." for path, module in model.named_modules() if path}
    parts = {"model.": model.get_decoder(), "lm_head.": model.get_output_embeddings()}
    if not paths.keys() >= set(parts.values()):
        return {}
    return {prefix: paths[part] for prefix, part in parts.items()}


def _past_the_last_layer(model: Any, own: dict[str, str]) -> set[str]:
    """The checkpoint's tensors of a draft head that is stored as a further layer of the decoder."""
    lists = (item for item in model.named_modules() if isinstance(item[1], torch.nn.ModuleList))
    decoder = set(model.get_decoder().children())
    path, layers = next(((path, part) for path, part in lists if part in decoder), ("", ()))
    numbered = re.compile(rf"{re.escape(path)}\.(\d+)\.")
    return {n for n in own if (at := numbered.match(own[n])) and int(at[1]) >= len(layers)}
