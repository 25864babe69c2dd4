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
def test_a_real_layer_beside_a_device_copy(capsys):
    """The times are reported and never judged."""
    from triton.testing import do_bench

    weights = torch.randn(128, 384, 2048, device=DEVICE).bfloat16()  # Qwen3-30B-A3B's w13, one rank
    out = torch.empty_like(weights)
    copy = do_bench(lambda: out.copy_(weights))
    encode = do_bench(lambda: codec.quantize(weights))
    encoded = codec.quantize(weights)
    decode = do_bench(lambda: codec.dequantize(encoded, out))
    with capsys.disabled():
        print(
            f"\n{torch.cuda.get_device_name()}: copy {copy:.3f} ms, "
            f"quantize {encode / copy:.2f}x that, dequantize {decode / copy:.2f}x"
        )
    fp4.assert_same_bits(out[-2:], fp4.rounded(weights[-2:]))
