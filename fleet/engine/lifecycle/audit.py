"""One worker's audit of its whole model."""

from typing import Any

import torch

from fleet.engine.lifecycle.addresses import AddressWatch
from fleet.engine.lifecycle.deferral import audit_deferral, is_latent_runner
from fleet.engine.lifecycle.experts import ExpertsWatch, is_experts_layer
from fleet.types import DeferralStatus


class Audit:
    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._addresses = AddressWatch(model, device)
        self.layers = {
            name: ExpertsWatch(module)
            for name, module in model.named_modules()
            if is_experts_layer(module)
        }

        self._runners = {name: m for name, m in model.named_modules() if is_latent_runner(m)}

    def deferral(
        self, *, sm100: bool, waived: bool
    ) -> tuple[list[DeferralStatus], list[tuple[str, str, str]]]:
        """What each of K3's runners chose, and the violations. Only being off can be waived."""
        chosen, violations = [], []
        for name, runner in self._runners.items():
            status, problems = audit_deferral(runner, sm100=sm100)
            chosen.append(status)
            violations += [(name, *problem) for problem in problems if status.on or not waived]
        return chosen, violations

    def before_load(self) -> None:
        self._addresses.before_load()
        for layer in self.layers.values():
            layer.before_load()

    def after_load(self) -> list[tuple[str, str, str]]:
        """Each violation: the layer, the attribute, and what happened to it."""
        broken = [
            (name, *violation)
            for name, layer in self.layers.items()
            for violation in layer.after_load()
        ]
        return broken + [(*place, problem) for place, problem in self._addresses.after_load()]

    def kernels(self) -> list[dict[str, Any]]:
        """For each MoE layer, what runs it and how often it was built and converted."""
        return [
            {
                "method": type(layer.method).__name__,
                "experts": type(layer.experts).__name__,
                "builds": layer.counts["builds"],
                "conversions": layer.counts["conversions"],
            }
            for layer in self.layers.values()
        ]
