import re
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet import FleetError
from fleet.sync import deltas
from fleet.sync.buckets import Bucket, pack
from fleet.sync.changes import change, changes
from fleet.sync.digests import digest, fingerprint
from fleet.sync.manifest import Entry
from fleet.sync.store import WeightStore


def described(data):
    return {"w": Entry("uint8", (), 0, len(data))}, {"w": digest(data)}


def send(store, publish_id, data, cuts=(), size=1 << 20, base=None):
    """Returns the image's path and fingerprint, and the buckets as they travelled."""
    store.begin(publish_id, len(data))
    ends = sorted({0, len(data), *(cut % len(data) for cut in cuts)})
    pieces = [(start, data[start:end]) for start, end in pairwise(ends)]
    buckets = list(pack(reversed(pieces), size))
    if base:
        with open(base[0], "rb") as image:
            buckets = [*deltas.encode(reversed(pieces), size, image.fileno(), base[1])]
    for bucket in buckets * 2:  # a bucket may be sent again
        assert sum(length for _, length in bucket.spans) <= size
        store.write(publish_id, bucket)
    manifest, digests = described(data)
    return store.verify(publish_id, manifest, digests), fingerprint(digests), buckets


@settings(max_examples=40)
@given(
    st.integers(1, 3000),
    st.lists(st.tuples(st.integers(0), st.integers(1, 255)), max_size=30),
    st.lists(st.integers(0), max_size=4),
    st.integers(100, 2000),
)
def test_a_delta_is_lossless_however_the_image_is_cut(length, flips, cuts, size):
    old = np.random.default_rng(length).integers(256, size=length, dtype=np.uint8)
    new = old.copy()
    for place, flip in flips:
        new[place % length] ^= flip
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deltas, "BLOCK_BYTES", 64)
        path, _, _ = send(store := WeightStore(), 2, new, cuts, size, base=send(store, 1, old))
    assert np.fromfile(path, np.uint8).tobytes() == new.tobytes()
    store.keep([])


def test_an_image_may_outgrow_its_base_as_when_an_adapter_joins_it(monkeypatch):
    junk = np.random.default_rng(1)  # in memory that was never written, and not the same twice
    fresh = lambda size, dtype: junk.integers(2, size=size, dtype=dtype)  # noqa: E731
    monkeypatch.setattr(deltas, "np", SimpleNamespace(**vars(np) | {"empty": fresh}))
    old = np.random.default_rng(0).integers(256, size=100_000, dtype=np.uint8)
    new = np.concatenate([old, np.ones(1000, np.uint8)])
    path, _, (bucket,) = send(store := WeightStore(), 2, new, base=send(store, 1, old))
    assert bucket.base and np.fromfile(path, np.uint8).tobytes() == new.tobytes()
    store.keep([])


@pytest.mark.parametrize(("changed", "most"), [(0, 0.001), (0.02, 0.02), (0.6, 1)])
def test_few_changes_cost_few_bytes_and_many_are_sent_in_full(changed, most):
    generator = torch.Generator().manual_seed(0)
    old = torch.randn(1 << 18, generator=generator).bfloat16().view(torch.int16)
    new = old + (torch.rand(len(old), generator=generator) < changed)
    base = send(store := WeightStore(), 1, old.numpy().view(np.uint8))
    (bucket,) = send(store, 2, new.numpy().view(np.uint8), base=base)[2]
    assert len(bucket.data) <= most * old.nbytes
    assert bool(bucket.base) == (most < 1)


def test_every_possible_change_of_a_word_is_kept():
    old = np.random.default_rng(0).integers(1 << 16, size=1 << 16, dtype=np.uint16)
    new = old + np.arange(1 << 16, dtype=np.uint16)
    change(old, changes(old, new))
    assert (old == new).all()


def test_a_sender_may_reuse_a_tensors_memory_for_the_next():
    def pieces(tensor):
        for number in range(64):
            tensor[0] = number
            yield number * len(tensor), tensor

    path, mark, _ = send(store := WeightStore(), 1, expected := np.zeros(64 << 12, np.uint8))
    store.begin(2, len(expected))
    with open(path, "rb") as base:
        for bucket in deltas.encode(
            pieces(np.zeros(1 << 12, np.uint8)), 1 << 14, base.fileno(), mark
        ):
            store.write(2, bucket)
    expected[:: 1 << 12] = range(64)
    assert Path(store.verify(2, *described(expected))).read_bytes() == expected.tobytes()


def test_a_store_refuses_a_delta_on_weights_that_it_does_not_hold():
    data = np.zeros(1000, np.uint8)
    base = send(_sender := WeightStore(), 1, data)
    send(other := WeightStore(), 1, data + 1)
    with pytest.raises(FleetError, match="does not hold the weights that a delta is based on"):
        send(other, 2, data, base=base)


def test_a_damaged_gap_cannot_write_outside_its_block():
    memory = np.zeros(1024, np.uint16)
    planes = changes(memory[:8], np.arange(8, dtype=np.uint16))
    planes[1, -1] = 1
    with pytest.raises(IndexError):
        change(memory[:8], planes)
    assert not memory[8:].any()


def test_a_bit_flipped_anywhere_in_a_delta_is_named_or_harmless():
    old = np.random.default_rng(0).integers(256, size=4096, dtype=np.uint8)
    new = old.copy()
    new[::1000] += 1
    path, mark, _ = send(store := WeightStore(), 1, old)
    with open(path, "rb") as base:
        (delta,) = deltas.encode([(0, new)], len(new), base.fileno(), mark)
    for bit in range(8 * len(delta.data)):
        damaged = delta.data.copy()
        damaged[bit // 8] ^= 1 << bit % 8
        store.begin(2, len(new))
        try:
            store.write(2, Bucket(delta.spans, damaged, mark))
            path = store.verify(2, *described(new))
        except FleetError as error:
            assert re.search("a delta was damaged|differ from those that were sent", str(error))
        else:
            assert Path(path).read_bytes() == new.tobytes()
