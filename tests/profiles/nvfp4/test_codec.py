import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant

from fleet.profiles.nvfp4 import codec
from tests.support import fp4, strategies


def assert_matches_vllm(weights):
    scales = fp4.global_scales(weights)
    reference = [ref_nvfp4_quant(*pair, 16) for pair in zip(weights, scales, strict=True)]
    values, block_scales = map(torch.stack, zip(*reference, strict=True))
    encoded = codec.quantize(weights)
    for candidate in (fp4.unpack(encoded.packed), encoded.block_scales), fp4.oracle(weights):
        fp4.assert_same_bits(candidate[0], values)
        fp4.assert_same_bits(candidate[1], block_scales)
    fp4.assert_same_bits(encoded.global_scales, 1.0 / scales)
    fp4.assert_same_bits(codec.dequantize(encoded), fp4.rounded(weights))


@given(strategies.weights(block=16))
def test_it_matches_vllm_bit_for_bit(weights):
    assert_matches_vllm(weights)


@pytest.mark.parametrize("case", fp4.hard_cases())
def test_it_matches_vllm_on_hard_cases(case):
    assert_matches_vllm(fp4.hard_cases()[case])


@pytest.mark.parametrize("axis", [1, 2])
def test_shards_that_share_an_amax_round_as_the_whole_does(axis):
    weights = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    shards = weights.chunk(4, axis)
    amax = torch.stack([codec.expert_amax(shard) for shard in shards]).amax(0)
    rounded = [codec.dequantize(codec.quantize(shard, amax)) for shard in shards]
    fp4.assert_same_bits(torch.cat(rounded, axis), fp4.rounded(weights))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_weights_are_refused_on_every_rank(value):
    sound = torch.ones(2, 4, 32, dtype=torch.bfloat16)
    broken = sound.clone()
    broken[1, 2, 17] = value
    assert codec.expert_amax(broken).tolist() == [1, torch.inf]
    for weights, amax in (
        (broken, None),
        (broken, torch.ones(2)),
        (sound, codec.expert_amax(broken)),
    ):
        with pytest.raises(ValueError, match="non-finite"):
            codec.quantize(weights, amax)


@pytest.mark.parametrize("weights", [torch.ones(1, 2, 16), torch.ones(1, 2, 24).bfloat16()])
def test_other_dtypes_and_partial_blocks_are_refused(weights):
    with pytest.raises(ValueError, match="expected BF16"):
        codec.quantize(weights)


@pytest.mark.engine
def test_the_triton_codec_passes_its_gpu_tests_in_the_interpreter():
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--noconftest", "tests/gpu/test_triton_codec.py"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout
    assert f"{len(fp4.hard_cases()) + 2} passed" in result.stdout
