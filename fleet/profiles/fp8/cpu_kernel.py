"""The FP8 codec on a CPU, as one pass over memory. torch converts to FP8 a value at a time."""

from typing import Any

from numpy import float32, int32

from fleet.profiles._floats import as_bits, as_float, bf16_bits, compiled, nearest


@compiled
def round_rows(bits: Any, scales: Any) -> None:
    """`bits` are BF16 values as int16."""
    for index, scale in enumerate(scales):
        row = bits[index]
        for i in range(len(row)):
            value = as_float(int32(row[i]) << 16) / scale
            magnitude = nearest(min(abs(value), float32(448)), -6, 3)[0]
            row[i] = bf16_bits(magnitude * scale) | ((as_bits(value) >> 16) & 0x8000)
