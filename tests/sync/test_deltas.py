from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet.sync import deltas
from fleet.sync.buckets import WHOLE, Block, read_spans
from fleet.sync.changes import change, changes
from fleet.sync.checksum import COLUMN_KEYS, checksums


def block_of(image, *spans):
    spans = np.array(spans or [(0, len(image))])
    return Block(spans, read_spans(image, spans).copy())


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 3999), st.integers(1, 255)), max_size=30),
    st.sets(st.integers(1, 1999), max_size=4),
    st.booleans(),
)
def test_a_delta_is_lossless_both_ways_however_its_block_is_cut(flips, cuts, as_on_a_gpu):
    old = np.random.default_rng(0).integers(256, size=4000, dtype=np.uint8)
    new, image = old.copy(), old.copy()
    for place, flip in flips:
        new[place] ^= flip
    spans = [(2 * a, 2 * (b - a)) for a, b in pairwise([0, *sorted(cuts), 2000])]
    block = block_of(new, *reversed(spans))
    delta = deltas.encode(
        block._replace(data=torch.tensor(block.data)) if as_on_a_gpu else block, old
    )
    assert delta.data.tobytes() == deltas.encode(block, old).data.tobytes()
    offsets, sizes = block.spans.T
    for sign, expected in (1, new), (-1, old):
        sums = checksums(expected.ctypes.data + offsets, sizes, offsets)
        assert deltas.apply(delta, image, sign).tolist() == sums.tolist()
        assert image.tobytes() == expected.tobytes()


@pytest.mark.parametrize("spans", [[(1, 100)], [(0, 99)], [(0, 100), (900, 200)]])
def test_odd_bytes_and_those_beyond_the_base_are_sent_whole(spans):
    image = np.zeros(2000, np.uint8)
    assert deltas.encode(block_of(image, *spans), image[:1000]).changed == WHOLE


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(("changed", "most"), [(0, 0.001), (0.02, 0.02), (0.6, 1)])
def test_few_changes_cost_few_bytes_and_many_are_sent_in_full(changed, most, as_on_a_gpu):
    generator = torch.Generator().manual_seed(0)
    old = torch.randn(1 << 18, generator=generator).bfloat16().view(torch.int16)
    new = (old + (torch.rand(len(old), generator=generator) < changed)).view(torch.uint8)
    block = Block(np.array([(0, len(new))]), new if as_on_a_gpu else new.numpy())
    delta = deltas.encode(block, old.numpy().view(np.uint8))
    assert len(delta.data) <= most * old.nbytes
    assert (delta.changed != WHOLE) == (most < 1)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_every_possible_change_of_a_word_is_kept(as_on_a_gpu):
    old = np.random.default_rng(0).integers(256, size=10 << 16, dtype=np.uint8)
    new = old.copy()
    new.view(np.uint16)[::5] += np.arange(1 << 16, dtype=np.uint16)
    block = Block(np.array([(0, len(new))]), torch.tensor(new) if as_on_a_gpu else new)
    assert deltas.apply(deltas.encode(block, old), old, 1) == checksums(
        [new.ctypes.data], len(new), 0
    )
    assert (old == new).all()


def test_a_damaged_gap_cannot_write_outside_its_block():
    memory = np.zeros(1024, np.uint16)
    planes = changes(memory[:8], np.arange(8, dtype=np.uint16), 8)
    planes[0, -1] += 1
    assert change(memory, np.array([(0, 8)]), planes, 1, COLUMN_KEYS) is None
    assert not memory.any()
