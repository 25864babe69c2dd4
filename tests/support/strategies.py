import torch
from hypothesis import strategies as st

from tests.support.fp4 import MIDPOINTS


@st.composite
def weights(draw, block, largest_exponent=120):
    """BF16 experts whose blocks are zero, random or full of ties, at any scale."""
    shape = draw(st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 9)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    ties = torch.cat([MIDPOINTS, -MIDPOINTS, torch.tensor([6, -0.0])]).repeat(block // 16) * 7
    kinds = torch.randint(4, (*shape, 1), generator=generator)
    values = torch.randn(*shape, block, generator=generator) * 10
    values = torch.where(kinds == 0, ties / draw(st.sampled_from([1, 7])), values) * (kinds != 1)
    spread = torch.randint(draw(st.integers(1, 40)), (*shape, 1), generator=generator)
    exponents = draw(st.integers(-135, largest_exponent)) - spread
    return (values * 2.0 ** exponents.double()).flatten(-2).bfloat16()
