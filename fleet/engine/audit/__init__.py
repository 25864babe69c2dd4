"""The audit of a reload, in one worker.

A captured graph keeps the kernel and the addresses that it saw. So a reload must convert the new
weights, keep each kernel, and leave every tensor in place. `Audit` checks that,
`LiveWeights` watches the tensors' values, and the ledger follows those that vLLM's loaders get.
They know vLLM's objects only by their attributes, so they also run where there is only torch.
"""

from collections.abc import Container
from typing import Any

import torch

from fleet.engine.audit.addresses import AddressWatch
from fleet.engine.audit.experts import ExpertsWatch, watch_of
from fleet.profiles import Profile


class Audit:
    def __init__(self, model: torch.nn.Module, device: torch.device, profile: Profile) -> None:
        self.addresses = AddressWatch(model, device)
        parts = model.named_modules()
        self.layers = {name: layer for name, part in parts if (layer := watch_of(part, profile))}

    def before_load(self) -> None:
        self.addresses.before_load()
        for layer in self.layers.values():
            layer.before_load()

    def after_load(self, left_alone: Container[str] = ()) -> list[tuple[str, str, str]]:
        """Each violation: the layer, the attribute, and what happened to it.

        The load carried nothing of the layers in `left_alone`, so they had nothing to convert.
        """
        layers = ((name, layer) for name, layer in self.layers.items() if name not in left_alone)
        broken = [(name, *violation) for name, layer in layers for violation in layer.after_load()]
        return broken + [(*place, problem) for place, problem in self.addresses.after_load()]

    def kernels(self) -> list[dict[str, Any]]:
        return [layer.report() for layer in self.layers.values() if isinstance(layer, ExpertsWatch)]
