import pytest
import torch
from hypothesis import given

from fleet.profiles.fp8 import codec
from tests.support import fp4, fp8, strategies

pytestmark = pytest.mark.contract

E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
TIES = torch.cat([E4M3, (E4M3[1:] + E4M3[:-1]) / -2]) * 2.0 ** torch.arange(-30, 30)[:, None]
CASES = fp4.hard_cases() | {"e4m3_ties": TIES.bfloat16()}


def rounded(weights, amax=None):
    weights = weights.clone(memory_format=torch.contiguous_format)
    codec.round_(weights, codec.row_amax(weights) if amax is None else amax)
    return weights


def assert_matches_vllm(weights):
    values, scales = fp8.oracle(rows := weights.flatten(0, -2))
    ours = codec.scales_of(codec.row_amax(weights))
    fp4.assert_same_bits(ours, scales[:, 0])
    fp4.assert_same_bits(codec.quantize(rows, ours), values)
    for dtype in torch.bfloat16, torch.float32:  # numba's kernel, and the torch that a GPU runs
        fp4.assert_same_bits(rounded(weights.to(dtype)).bfloat16(), fp8.rounded(weights))


@given(strategies.weights(block=16))
def test_it_matches_vllm_bit_for_bit(weights):
    assert_matches_vllm(weights)


@pytest.mark.parametrize("case", CASES)
def test_it_matches_vllm_on_hard_cases(case, monkeypatch):
    monkeypatch.setattr(codec, "CHUNK", 1000)
    assert_matches_vllm(CASES[case])


def test_shards_that_share_an_amax_round_as_the_whole_does():
    weights = CASES["mixed_blocks"]
    shards = weights.chunk(16, -1)  # of an odd width
    amax = torch.stack([codec.row_amax(shard) for shard in shards]).amax(0)
    joined = torch.cat([rounded(shard, amax) for shard in shards], -1)
    fp4.assert_same_bits(joined, fp8.rounded(weights))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_rounding_hides_no_weight_that_is_not_finite(value, dtype):
    weights = torch.ones(3, 40, dtype=dtype)
    weights[1, 17] = value
    assert rounded(weights).isfinite().sum(1).tolist() == [40, 0, 40]
