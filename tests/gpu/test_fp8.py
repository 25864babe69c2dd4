"""The FP8 codec on a GPU, against the CPU's kernel and the GPU's own FP8 products."""

import pytest
import torch

from fleet.profiles.fp8 import codec
from tests.support import fp4

HAS_FP8 = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)


def rounded(weights):
    codec.round_(weights := weights.clone(), codec.row_amax(weights))
    return weights


def encoded(rows):
    scales = codec.scales_of(codec.row_amax(rows))
    return codec.quantize(rows, scales), scales[:, None]


@pytest.mark.parametrize("case", fp4.hard_cases())
def test_it_has_the_bits_of_torchs_fp8_on_a_cpu(device, case):
    weights = fp4.hard_cases()[case]
    values, scales = encoded(weights.flatten(0, -2))
    expected = (values.float() * scales).bfloat16().view(weights.shape)
    fp4.assert_same_bits(rounded(weights.to(device)), expected)


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_FP8, reason="needs a GPU with FP8")
def test_rounded_weights_give_the_product_of_an_fp8_kernel():
    torch.manual_seed(0)
    weights, x = (torch.randn(rows, 2048, device="cuda").bfloat16() for rows in (768, 64))
    (a, a_scales), (b, b_scales) = encoded(x), encoded(weights)
    product = torch._scaled_mm(a, b.t(), a_scales, b_scales.t(), out_dtype=torch.bfloat16).float()

    def error(weights):
        return (rounded(x).float() @ weights.float().t() - product).norm() / product.norm()

    assert error(rounded(weights)) < 0.008 and error(weights) > 0.02
