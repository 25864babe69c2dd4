"""A trainer's module as named tensors. PEFT's adapters are merged, and the module is unchanged."""

import copy
import re
import sys
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch

from fleet.errors import PublishRejected

# What DDP, torch.compile, activation checkpointing and PEFT add to names.
WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:module|_orig_mod|_checkpoint_wrapped_module|base_model\.model)\."
)


def tensors_of(weights: Any) -> Any:
    """Anything but a module is returned as it is."""
    if not isinstance(weights, torch.nn.Module):
        return weights
    if "peft" in sys.modules and any(hasattr(part, "peft_config") for part in weights.modules()):
        return Merged(weights)
    return weights.state_dict()


class Merged(Mapping[str, torch.Tensor]):
    """PEFT merges a copy of each layer as it is read. Undoing a merge would not restore BF16."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._merge = lru_cache(1)(_merge)  # a layer's tensors are read together
        layers = {WRAPPERS.sub("", path): pair for path, *pair in _adapted_layers(model, "")}
        self._adapted = {
            path + name: (layer, name)
            for path, (layer, base) in layers.items()
            for name in base.state_dict()
        }
        self.unmerged = {WRAPPERS.sub("", name): t for name, t in model.state_dict().items()}
        self._plain = [
            name
            for name in self.unmerged
            if layers.keys().isdisjoint(accumulate(f"{part}." for part in name.split(".")))
        ]

    def __getitem__(self, name: str) -> torch.Tensor:
        if name in self._adapted:
            layer, own_name = self._adapted[name]
            return self._merge(layer)[own_name]
        tensor: torch.Tensor = self.unmerged[name]
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter([*self._plain, *self._adapted])

    def __len__(self) -> int:
        return len(self._plain) + len(self._adapted)


def _adapted_layers(module: Any, path: str) -> Iterator[tuple[str, Any, torch.nn.Module]]:
    """Each outermost one, with its path and the layer that it stands for."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    if isinstance(module, PeftModel) and module.active_peft_config.is_prompt_learning:
        raise PublishRejected("learned prompts cannot be merged into the weights")
    if isinstance(module, BaseTunerLayer):
        yield path, module, module.get_base_layer()
    elif isinstance(module, AuxiliaryTrainingWrapper):  # modules_to_save, or trainable tokens
        trained = getattr(module, "token_adapter", None)
        yield path, module, trained.get_base_layer() if trained else module.original_module
    else:
        for name, child in module.named_children():
            yield from _adapted_layers(child, f"{path}{name}.")


@torch.no_grad()
def _merge(layer: Any) -> dict[str, torch.Tensor]:
    from peft.tuners.tuners_utils import BaseTunerLayer

    layer = copy.deepcopy(layer)
    if not isinstance(layer, BaseTunerLayer):
        active = not layer.disable_adapters
        return dict(layer.unload_and_optionally_merge_module(active, False, None).state_dict())
    for nested in layer.modules():  # as for the several parameters of one layer's experts
        if isinstance(nested, BaseTunerLayer) and not (nested.merged or nested.disable_adapters):
            nested.merge()
    return dict(layer.get_base_layer().state_dict())
