"""Checks that a layer builds its kernel once, and converts its weights at every reload."""

from collections import Counter
from collections.abc import Iterator
from functools import wraps
from typing import Any

import torch

from fleet.profiles import Profile, Promise

POST_LOAD = "process_weights_after_loading"

# Any profile may leave experts unquantized. A method with no promise may rebuild its kernel.
UNQUANTIZED = {"UnquantizedFusedMoEMethod": Promise("_setup_kernel", keeps_kernel=True)}
REBUILDS = Promise(POST_LOAD, keeps_kernel=False)


def is_experts_layer(module: torch.nn.Module) -> bool:
    method = getattr(module, "quant_method", None)
    return hasattr(method, "moe_kernel") and hasattr(module, "w2_weight")


def promise_of(module: torch.nn.Module, profile: Profile) -> Promise | None:
    promises = {**UNQUANTIZED, **profile.promises}
    lineage = (cls.__name__ for cls in type(getattr(module, "quant_method", None)).__mro__)
    return next((promises[name] for name in lineage if name in promises), None)


def watch_of(module: torch.nn.Module, profile: Profile) -> "ConversionWatch | None":
    """Call it after the cold start, which counts as the first build and the first conversion."""
    promise = promise_of(module, profile)
    if is_experts_layer(module):
        return ExpertsWatch(module, promise or REBUILDS)
    own = "quant_method" in vars(module)  # a LoRA wrapper passes on its base layer's
    return ConversionWatch(module, promise) if promise and own else None


class ConversionWatch:
    """All that a dense layer needs, since its kernel is made with the layer."""

    def __init__(self, layer: Any, promise: Promise) -> None:
        self._layer, self._promise = layer, promise
        self.method = layer.quant_method
        self.counts = Counter(builds=1, conversions=1, post_loads=1)
        self._before = self.counts.copy()
        self._count_calls(self.method, promise.conversion, "conversions")

    def before_load(self) -> None:
        self._before = self.counts.copy()

    def after_load(self) -> Iterator[tuple[str, str]]:
        """Each broken promise: the attribute, and what happened to it."""
        return self._ran_once("conversions", self._promise.conversion)

    def _count_calls(self, owner: Any, name: str, counter: str) -> None:
        function = getattr(owner, name)

        @wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            self.counts[counter] += 1
            return result

        setattr(owner, name, counted)

    def _ran_once(self, counter: str, attribute: str) -> Iterator[tuple[str, str]]:
        if (runs := self.counts[counter] - self._before[counter]) != 1:
            yield f"quant_method.{attribute}", f"ran {runs} times" if runs else "did not run"


class ExpertsWatch(ConversionWatch):
    def __init__(self, layer: Any, promise: Promise) -> None:
        super().__init__(layer, promise)
        self._adopt_kernel()

    def _adopt_kernel(self) -> None:
        self._kernel, self._config = self.method.moe_kernel, self.method.moe_quant_config
        self._experts = self.experts
        if self._promise.keeps_kernel:
            self._count_calls(self._experts, POST_LOAD, "post_loads")

    @property
    def experts(self) -> Any:
        """The kernel's part that computes the experts. None for a method that has no kernel."""
        return getattr(self.method.moe_kernel, "fused_experts", None)

    def report(self) -> dict[str, Any]:
        """What runs the layer, and how often it was built and converted."""
        names = {"method": type(self.method).__name__, "experts": type(self.experts).__name__}
        return names | {count: self.counts[count] for count in ("builds", "conversions")}

    def after_load(self) -> Iterator[tuple[str, str]]:
        rebuilt = self.method.moe_kernel is not self._kernel or self.experts is not self._experts
        if self._promise.keeps_kernel:
            if rebuilt:
                yield "quant_method.moe_kernel", "was rebuilt"
            else:
                yield from self._ran_once("post_loads", f"moe_kernel.fused_experts.{POST_LOAD}")
            if self.method.moe_quant_config is not self._config:
                yield "quant_method.moe_quant_config", "was rebuilt"
        yield from super().after_load()
        yield from self._stale_scales()
        self._config = self.method.moe_quant_config
        if rebuilt:
            self.counts["builds"] += 1
            self._adopt_kernel()

    def _stale_scales(self) -> Iterator[tuple[str, str]]:
        if not self._promise.keeps_kernel:
            return
        config = self.method.moe_quant_config
        for derived, source in self._promise.scales.items():
            if not getattr(config, derived).equal(getattr(self._layer, source)):
                yield f"quant_method.moe_quant_config.{derived}", f"differs from the new {source}"
        # The config usually shares the layer's storage, which vLLM refreshes only after post-load
        # processing. A stale scale then survives only in what that processing derived from it.
        derive = getattr(self.experts, "_compute_g1_scale_c", None)
        if derive and not self._layer.g1_scale_c.equal(derive()):
            yield "g1_scale_c", "was derived from stale scales"
