"""The checkpoint's own weights, in BF16."""

from collections.abc import Mapping
from typing import Any

from fleet.models.shape import Shape
from fleet.profiles import Profile, selection
from fleet.profiles.selection import Kernels, Target


class Bf16(Profile, name="bf16"):
    kernels = "the platform's BF16 kernels"

    def kernels_on(
        self, key: str, shape: Shape, engine: Mapping[str, Any], target: Target
    ) -> Kernels:
        attention = f"attention on {selection.attention(shape, engine, target)}"
        if not shape.experts:
            return Kernels(f"BF16 layers on cuBLAS, and {attention}")
        backend = selection.bf16_experts(key, engine, target)
        padding = backend.padding(shape, engine["tensor_parallel_size"])
        padded = f", padded by {padding - 1:.0%}" if padding > 1 else ""
        return Kernels(f"BF16 experts on {backend.name}{padded}, and {attention}", padding)
