"""The audit of a reload, in one worker.

A captured graph keeps the kernel and the addresses that it saw. So a reload must convert the new
weights, keep each kernel, and leave every tensor in place. `Audit` checks that,
`LiveWeights` watches the tensors' values, and the ledger follows those that vLLM's loaders get.
They know vLLM's objects only by their attributes, so they also run where there is only torch.
"""

from typing import Any

import torch

from fleet.engine.audit.addresses import AddressWatch
from fleet.engine.audit.experts import ExpertsWatch, is_experts_layer
from fleet.profiles import Profile


class Audit:
    def __init__(self, model: torch.nn.Module, device: torch.device, profile: Profile) -> None:
        self.addresses = AddressWatch(model, device)
        parts = model.named_modules()
        self.layers = {name: ExpertsWatch(m, profile) for name, m in parts if is_experts_layer(m)}

    def before_load(self) -> None:
        self.addresses.before_load()
        for layer in self.layers.values():
            layer.before_load()

    def after_load(self) -> list[tuple[str, str, str]]:
        """Each violation: the layer, the attribute, and what happened to it."""
        layers = self.layers.items()
        broken = [(name, *violation) for name, layer in layers for violation in layer.after_load()]
        return broken + [(*place, problem) for place, problem in self.addresses.after_load()]

    def kernels(self) -> list[dict[str, Any]]:
        return [layer.report() for layer in self.layers.values()]
