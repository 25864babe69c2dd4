"""Rounding to small float formats without branches, for the codecs' numba kernels."""

from typing import Any

from numba import njit
from numpy import float32, int32

compiled: Any = njit(cache=True, nogil=True, error_model="numpy")


@compiled
def as_float(bits: Any) -> Any:
    return int32(bits).view(float32)


@compiled
def as_bits(value: Any) -> Any:
    return float32(value).view(int32)


@compiled
def nearest(magnitude: Any, lowest_exponent: int, mantissa_bits: int) -> tuple[Any, Any]:
    """The nearest value of a small float format, ties to even, and its code.

    Adding a number whose last place is the format's step makes the hardware do the rounding.
    """
    exponent = max(int32(as_bits(magnitude) >> 23), int32(127 + lowest_exponent))
    large = as_float((exponent + 23 - mantissa_bits) << 23)
    total = magnitude + large
    binade = int32(exponent - 127 - lowest_exponent)
    return total - large, int32((as_bits(total) & 0xFF) + (binade << mantissa_bits))


@compiled
def bf16_bits(value: Any) -> Any:
    bits = as_bits(value)
    return int32(int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) & 0xFFFF
