"""On a GPU, or on a CPU under TRITON_INTERPRET=1."""

import os

import pytest
import torch

from fleet.profiles.nvfp4 import codec
from tests.support import fp4

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU"),
]


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch):
    if INTERPRETED:
        from fleet.profiles.nvfp4 import triton_kernels

        monkeypatch.setattr(codec, "_kernels", lambda _: triton_kernels)


@pytest.mark.parametrize("case", fp4.hard_cases())
def test_it_matches_the_oracle_bit_for_bit(case):
    weights = fp4.hard_cases()[case].to(DEVICE)
    values, block_scales = fp4.oracle(weights)
    encoded = codec.quantize(weights)
    fp4.assert_same_bits(fp4.unpack(encoded.packed), values)
    fp4.assert_same_bits(encoded.block_scales, block_scales)
    fp4.assert_same_bits(codec.dequantize(encoded), fp4.rounded(weights))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_the_kernel_finds_a_non_finite_weight(value):
    weights = torch.ones(2, 300, 32, dtype=torch.bfloat16, device=DEVICE)
    weights[1, 299, 31] = value
    with pytest.raises(ValueError, match="non-finite"):
        codec.quantize(weights, torch.ones(2, device=DEVICE))


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
def test_a_real_layer_has_the_bits_of_the_cpu():
    weights = torch.randn(128, 384, 2048, device=DEVICE).bfloat16()  # Qwen3-30B-A3B's w13, one rank
    ours, theirs = codec.quantize(weights), codec.quantize(weights.cpu())
    for one, other in zip(ours, theirs, strict=True):
        assert one.cpu().view(torch.uint8).equal(other.view(torch.uint8))
    fp4.assert_same_bits(codec.dequantize(ours), codec.dequantize(theirs))
