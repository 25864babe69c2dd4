"""FP8 per channel: E4M3 values, and an FP32 scale for each row of a matrix.

It rounds exactly as vLLM's `fp8_per_channel` does.
"""

import torch

from fleet.profiles.nvfp4.codec import expert_amax

LARGEST = 448.0  # of E4M3
LEAST_SCALE = 1 / (LARGEST * 512)
CHUNK = 1 << 24  # values that are held in FP32 at once


def row_amax(weights: torch.Tensor) -> torch.Tensor:
    """Each row's largest magnitude, flat. A NaN gives infinity, which no maximum can drop."""
    return expert_amax(weights.flatten(0, -2))


def scales_of(amax: torch.Tensor) -> torch.Tensor:
    # On a GPU, torch would turn a division by a Python number into a product.
    return (amax / amax.new_tensor(LARGEST)).clamp_min(LEAST_SCALE)


def quantize(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (rows / scales[:, None]).clamp_(-LARGEST, LARGEST).to(torch.float8_e4m3fn)


def round_(weights: torch.Tensor, amax: torch.Tensor) -> None:
    """Quantize and decode, in place. A row that is not finite stays so, as on an FP8 kernel.

    Where ranks share a row, `amax` is the maximum of their `row_amax`.
    """
    rows, scales = weights.detach().view(-1, weights.shape[-1]), scales_of(amax)
    if rows.is_cpu and rows.dtype == torch.bfloat16:
        from fleet.profiles.fp8.cpu_kernel import round_rows  # a GPU's machine may lack numba

        round_rows(rows.view(torch.int16).numpy(), scales.numpy())
        return
    count = max(1, CHUNK // rows.shape[1])
    for some, own in zip(rows.split(count), scales.split(count), strict=True):
        some.copy_(quantize(some, own).float().mul_(own[:, None]))
