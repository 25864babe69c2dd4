"""A LoRA adapter in a manifest: two factors for each adapted module, after the base weights.

A module's output gains B @ A @ x. The adapter's scaling is already in B.
"""

from collections.abc import Mapping

from fleet.sync.manifest import Entry, Manifest, layer_order

PREFIX = "lora."
RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that vLLM prepares for

Shapes = Mapping[str, tuple[int, ...]]


def factor_names(module: str) -> tuple[str, str]:
    return f"{PREFIX}{module}.A", f"{PREFIX}{module}.B"


def is_factor(name: str) -> bool:
    return name.startswith(PREFIX)


def module_of(factor: str) -> str:
    return factor.removeprefix(PREFIX).rpartition(".")[0]


def manifest_of(factors: Shapes) -> Manifest:
    return {name: Entry("bfloat16", 2, factors[name]) for name in sorted(factors, key=layer_order)}


def ranks_of(manifest: Manifest) -> dict[str, int]:
    """By adapted module. Empty without an adapter."""
    first_factors = (name for name in manifest if is_factor(name) and name.endswith(".A"))
    return {module_of(name): manifest[name].shape[0] for name in first_factors}
