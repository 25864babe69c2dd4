import pytest
import torch
from hypothesis import given

from fleet.profiles.kimi_k3 import mxfp4
from tests.support import fp4, strategies
from tests.support.compressed import compress, decompress


def assert_matches_compressed_tensors(weights):
    with torch.compiler.set_stance("force_eager"):  # it would compile its rounding for each shape
        reference = compress(weights)
    encoded = mxfp4.quantize(weights)
    assert encoded.scales.equal(reference["weight_scale"])
    assert encoded.packed.equal(reference["weight_packed"])
    fp4.assert_same_bits(mxfp4.dequantize(encoded), decompress(reference))


@given(strategies.weights(block=32))
def test_it_matches_compressed_tensors_bit_for_bit(weights):
    assert_matches_compressed_tensors(weights.flatten(0, 1))


@pytest.mark.parametrize("case", ["every_value", "every_value_shuffled", "ties"])
def test_it_matches_on_hard_cases(case):
    weights = fp4.hard_cases()[case].view(-1, 32)
    assert_matches_compressed_tensors(weights.clamp(-2.9e38, 2.9e38))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 3e38])
def test_weights_that_are_or_would_become_non_finite_are_refused(value):
    weights = torch.ones(200, 64, dtype=torch.bfloat16)
    weights[150, 33] = value
    with pytest.raises(ValueError, match="non-finite"):
        mxfp4.quantize(weights)
