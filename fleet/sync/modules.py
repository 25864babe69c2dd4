"""A trainer's module as named tensors. It is left unchanged."""

import copy
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from fleet.errors import PublishRejected
from fleet.sync.adapter import RANKS, factor_names, module_of

# What DDP, torch.compile, activation checkpointing and PEFT add to names.
WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:module|_orig_mod|_checkpoint_wrapped_module|base_model\.model)\."
)
PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
"""Those that leave the base weights alone, unlike PiSSA or OLoRA."""


def tensors_of(weights: Any) -> Any:
    """Anything but a module is returned as it is."""
    if not isinstance(weights, torch.nn.Module):
        return weights
    if "peft" in sys.modules and any(hasattr(part, "peft_config") for part in weights.modules()):
        return Adapted(weights)
    return weights.state_dict()


class Adapted(Mapping[str, torch.Tensor]):
    """A PEFT model's base weights and, apart from them, its active LoRA adapters as one.

    Merged into BF16 weights, most of a small step would be rounded away. Each tensor is made as it
    is read, since for a sharded model that takes every rank.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer

        self.state = {WRAPPERS.sub("", name): t for name, t in model.state_dict().items()}
        self.factors: dict[str, tuple[int, ...]] = {}
        """The shape of each of the adapter's tensors."""
        self._makers: dict[str, Callable[[], torch.Tensor]] = {}
        trained = (name for name, one in model.named_parameters() if one.requires_grad)
        self._trained = {WRAPPERS.sub("", name) for name in trained}
        self._outside = [*_trained_biases(model)]
        """How the base weights may have come to differ from the checkpoint's."""
        layers = {WRAPPERS.sub("", path): layer for path, layer in _adapted_layers(model, "")}
        for name in self.state:
            if layers.keys().isdisjoint(accumulate(f"{part}." for part in name.split("."))):
                self._add(name, name)
        for path, layer in layers.items():
            if isinstance(layer, BaseTunerLayer):
                self._add_lora(path, layer)
            else:  # modules_to_save, or trainable tokens: they replace values, and add to none
                self._outside.append(f"PEFT replaces {path.removesuffix('.')}")
                tokens = getattr(layer, "token_adapter", None)
                original = tokens.get_base_layer() if tokens else layer.original_module
                for name in original.state_dict():
                    self._makers[path + name] = partial(_replaced, layer, name)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._makers[name]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def rename_adapter(self, rename: Callable[[str, torch.Size], str]) -> None:
        """`rename` takes an adapted module, and the shape of its weight."""
        names: dict[str, str] = {}
        for module in dict.fromkeys(map(module_of, self.factors)):
            renamed = rename(module, self[f"{module}.weight"].shape)
            names.update(zip(factor_names(module), factor_names(renamed), strict=True))
        self.factors = {names[name]: shape for name, shape in self.factors.items()}
        self._makers = {names.get(name, name): make for name, make in self._makers.items()}

    def drop_base(self) -> dict[str, torch.Tensor]:
        """Returns it. Refuses a model of which more than the adapter can have changed."""
        if self._outside:
            raise PublishRejected(
                "adapter_only=True would serve the checkpoint's base weights, but "
                f"{self._outside[0]}. Publish without adapter_only"
            )
        return {name: self._makers.pop(name)() for name in [*self] if name not in self.factors}

    def _add(self, name: str, own_name: str) -> None:
        if own_name in self._trained:
            self._outside.append(f"{name} is trainable")
        self._makers[name] = partial(self.state.__getitem__, own_name)

    def _add_lora(self, path: str, layer: Any) -> None:
        from peft.tuners import lora

        module = path.removesuffix(".")
        if type(layer) not in (lora.Linear, lora.Embedding):
            kind = "target_parameters, as for routed experts"
            other = f"{type(layer).__module__}.{type(layer).__name__}"
            raise _refusal(module, kind if isinstance(layer, lora.ParamWrapper) else other)
        for name in layer.base_layer.state_dict():
            self._add(path + name, f"{path}base_layer.{name}")
        if layer.merged:
            self._outside.append(f"an adapter is merged into {module}")
        applied = not (layer.disable_adapters or layer.merged)
        if not (active := [name for name in layer.active_adapters if applied and name in layer.r]):
            return
        for name in active:
            if name in layer.lora_variant:
                raise _refusal(module, type(layer.lora_variant[name]).__name__)
            if layer.lora_bias[name]:
                raise _refusal(module, "lora_bias")
        if (rank := sum(layer.r[name] for name in active)) > RANKS[-1]:
            raise _refusal(module, f"rank {rank}, which is above {RANKS[-1]}")
        key = "lora_embedding_{}.{}" if isinstance(layer, lora.Embedding) else "lora_{}.{}.weight"
        downs, ups = ([self.state[path + key.format(f, name)] for name in active] for f in "AB")
        scalings = [layer.scaling[name] for name in active]
        a, b = factor_names(module)
        self.factors |= {a: (rank, downs[0].shape[1]), b: (ups[0].shape[0], rank)}
        self._makers[a] = lambda: torch.cat(downs)
        self._makers[b] = lambda: torch.cat(
            [up.float() * scaling for up, scaling in zip(ups, scalings, strict=True)], dim=1
        )


def _adapted_layers(module: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each outermost one, with its path."""
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    if isinstance(module, PeftModel) and module.active_peft_config.is_prompt_learning:
        raise PublishRejected("replicas cannot serve learned prompts")
    for name in module.active_adapters if isinstance(module, BaseTuner) else ():
        init = getattr(module.peft_config[name], "init_lora_weights", True)
        if init not in PLAIN_INITS:
            raise PublishRejected(
                f"replicas cannot serve an adapter with init_lora_weights={init!r}: it holds a "
                "part of the base weights, so BF16 would round its steps away"
            )
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _adapted_layers(child, f"{path}{name}.")


def _trained_biases(model: torch.nn.Module) -> Iterator[str]:
    """A saved adapter brings them with it, even into a model that trains nothing."""
    for module in model.modules():
        for config in vars(module).get("peft_config", {}).values():
            if (bias := getattr(config, "bias", "none")) != "none":
                yield f"the adapter has bias={bias!r}"


@torch.no_grad()
def _replaced(wrapper: Any, name: str) -> torch.Tensor:
    """On a copy, since unloading changes it."""
    active = not wrapper.disable_adapters
    module = copy.deepcopy(wrapper).unload_and_optionally_merge_module(active, False, None)
    tensor: torch.Tensor = module.state_dict()[name]
    return tensor


def _refusal(module: str, feature: str) -> PublishRejected:
    return PublishRejected(f"replicas cannot serve the adapter of {module}: it uses {feature}")
