"""An NVFP4 oracle and hard inputs for it, in plain torch, for machines without vLLM.

tests/profiles/nvfp4/test_codec.py holds this oracle to vLLM's reference.
"""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MIDPOINTS = (E2M1[1:] + E2M1[:-1]) / 2


def unpack(packed):
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).long().cpu()
    return torch.cat([E2M1, -E2M1])[codes]


def global_scales(weights):
    return 2688.0 / weights.float().abs().amax((1, 2)).clamp_min(1e-8)


def oracle(weights):
    """The E2M1 values and the block scales, as floats."""
    blocks = weights.cpu().float().unflatten(-1, (-1, 16))
    scale = global_scales(weights).cpu()[:, None, None, None]
    wanted = scale * (blocks.abs().amax(-1, keepdim=True) * (1 / 6))
    block_scales = wanted.clamp(max=448).to(torch.float8_e4m3fn).float()
    step = block_scales * (1 / scale)
    scaled = (blocks * (1 / torch.where(step == 0, 1e8, step))).flatten(-2)
    below = torch.bucketize(scaled.abs(), MIDPOINTS)
    above = torch.bucketize(scaled.abs(), MIDPOINTS, right=True)
    values = E2M1[torch.where(below % 2 == 0, below, above)]  # a tie goes to the even code
    return torch.where(scaled < 0, -values, values), block_scales[..., 0]


def rounded(weights):
    """What NVFP4 makes of these weights, in BF16."""
    values, block_scales = oracle(weights)
    steps = block_scales * (1 / global_scales(weights).cpu())[:, None, None]
    return (values * steps.repeat_interleave(16, dim=-1)).bfloat16()


def hard_cases():
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(3, 37, 144, generator=generator)
    sizes = 2.0 ** torch.randint(-24, 1, (3, 37, 9), generator=generator).repeat_interleave(16, -1)
    ties = torch.cat([MIDPOINTS, -MIDPOINTS, torch.tensor([6, -0.0])]) * 448
    every = torch.arange(-(1 << 15), 1 << 15).short().view(torch.bfloat16)
    every = every[every.isfinite()]
    cases = {
        "normal": normal * 0.02,
        "mixed_blocks": normal * sizes,
        "zero_blocks": normal * (sizes > 2**-12),
        "all_zero": normal * 0,
        "tiny": normal * 1e-12,
        "subnormal": normal * 1e-39,
        "huge": normal * sizes * 5e37,
        "ties": (ties * 2.0 ** -torch.arange(20)[:, None])[None],
        "every_value": every.view(51, 16, 80),
        "every_value_shuffled": every[torch.randperm(len(every), generator=generator)].view(
            1, -1, 16
        ),
    }
    return {name: case.bfloat16() for name, case in cases.items()}


def assert_same_bits(actual, expected):
    """Stricter than equality: it tells -0 from 0."""
    actual, expected = (t.cpu().float().contiguous().view(torch.int32) for t in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
