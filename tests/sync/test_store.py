import errno
import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet import FleetError
from fleet.bench.measure import stored_bytes
from fleet.sync import deltas
from fleet.sync.buckets import Block, Bucket
from fleet.sync.checksum import checksums
from fleet.sync.store import WeightStore
from fleet.sync.transports import TransportError

NO_SPANS = np.zeros((0, 2), np.int64)


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def stepped(data):
    words = data.view(np.uint16)
    return (words + (np.random.default_rng(1).random(len(words)) < 0.02)).view(np.uint8)


def blocks_of(data, size):
    starts = range(0, len(data), size)
    return [
        Block(np.array([(at, len(data[at : at + size]))]), data[at : at + size]) for at in starts
    ]


def stage(store, publish_id, data, size=1 << 16, base=None):
    """Each bucket comes twice, as it may after a transport has failed."""
    store.begin(publish_id, len(data))
    for block in blocks_of(data, size)[::-1] * 2:
        if base is None:
            store.write(publish_id, Bucket.of([block]))
        else:
            store.write(publish_id, Bucket.of([deltas.encode(block, base)], publish_id - 1))


def image_of(store, publish_id):
    return Path(store.seal(publish_id, NO_SPANS)[0]).read_bytes()


@given(st.sampled_from(["delta", "whole", "unrelated"]), st.integers(0, 99), st.integers(20, 500))
def test_a_store_turns_to_either_of_two_versions(kind, growth, size):
    old = noise(1000)
    new = np.concatenate([noise(1000, 1) if kind == "unrelated" else stepped(old), noise(growth)])
    stage(store := WeightStore(), 1, old, size)
    path = Path(store.seal(1, NO_SPANS)[0])
    new = np.pad(new, (0, -len(new) % 8))
    stage(store, 2, new, size, base=old if kind == "delta" else None)
    assert path.read_bytes()[:1000] == old.tobytes()  # which replicas may load meanwhile
    for _ in range(2):
        assert image_of(store, 2) == new.tobytes()
        assert image_of(store, 1)[:1000] == old.tobytes()
    store.keep(2)
    assert path.read_bytes() == new.tobytes()
    with pytest.raises(FleetError, match="does not hold these weights"):
        image_of(store, 1)


@given(st.sets(st.integers(0, 1000), max_size=8), st.integers(20, 500), st.integers(0, 999))
def test_the_sums_that_patching_gives_are_of_the_bytes_in_the_image(cuts, size, decayed):
    stage(store := WeightStore(), 1, old := noise(1000))
    store.seal(1, NO_SPANS)
    stage(store, 2, stepped(old), size, base=old)
    (image := store._image.data)[decayed] ^= 1
    spans = np.array([(a, b - a) for a, b in pairwise(sorted(cuts))][::-1], int).reshape(-1, 2)
    (offsets, sizes), (_, sums) = spans.T, store.seal(2, spans)
    assert sums.tolist() == checksums(image.ctypes.data + offsets, sizes, offsets).tolist()


@pytest.mark.parametrize("as_delta", [True, False])
def test_it_holds_one_copy_and_what_undoes_the_step(as_delta):
    before, old = stored_bytes(os.getpid()), noise(4 << 20)
    stage(store := WeightStore(), 1, old)
    store.seal(1, NO_SPANS)
    stage(store, 2, stepped(old), base=old if as_delta else None)
    store.seal(2, NO_SPANS)
    assert len(old) < stored_bytes(os.getpid()) - before < 1.1 * len(old)
    store.keep(None)
    assert stored_bytes(os.getpid()) <= before


def test_what_was_never_sent_takes_no_room():
    before, (block,) = stored_bytes(os.getpid()), blocks_of(noise(1 << 16), 1 << 16)
    (store := WeightStore()).begin(1, 1 << 40)
    store.write(1, Bucket.of([block]))
    store.seal(1, block.spans)
    assert stored_bytes(os.getpid()) - before <= 2 << 20


def test_a_store_on_disk_leaves_no_file(tmp_path):
    stage(store := WeightStore(str(tmp_path)), 1, data := noise(8))
    image = Path(store.seal(1, NO_SPANS)[0])
    assert (image.read_bytes(), image.readlink().parent) == (data.tobytes(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_shows_before_the_image_is_touched(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stage(store := WeightStore(), 1, old := noise(1000))
    store.seal(1, NO_SPANS)
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(FleetError, match="No space left"):
        stage(store, 2, noise(1200, 1), 1200)
    assert image_of(store, 1)[:1000] == old.tobytes()


def test_a_late_bucket_of_an_abandoned_publish_is_refused():
    (store := WeightStore()).begin(1, 4)
    store.begin(2, 4)
    with pytest.raises(FleetError, match="does not hold these weights"):
        store.write(1, Bucket.of(blocks_of(noise(4), 4)))


def test_a_store_refuses_a_delta_on_weights_that_it_does_not_hold():
    stage(store := WeightStore(), 1, data := noise(1000))
    store.seal(1, NO_SPANS)
    with pytest.raises(FleetError, match="does not hold the weights that a delta is based on"):
        stage(store, 3, data, base=data)


def test_a_bit_flipped_anywhere_in_a_delta_shows_in_the_sums_and_costs_no_version():
    old, spans = noise(4096), np.array([(0, 4096)])
    stage(store := WeightStore(), 1, old)
    store.seal(1, NO_SPANS)
    stage(store, 2, new := stepped(old))
    _, right = store.seal(2, spans)
    bucket = Bucket.of([deltas.encode(Block(spans, new), old)], 1)
    for field in bucket:
        for bit in range(8 * field.nbytes):
            store.keep(1)
            store.begin(2, len(new))
            field.view(np.uint8)[bit // 8] ^= 1 << bit % 8
            with suppress(FleetError):
                store.write(2, bucket)
            field.view(np.uint8)[bit // 8] ^= 1 << bit % 8
            assert (store.seal(2, spans)[1] == right) == (image_of(store, 2) == new.tobytes())
            assert image_of(store, 1) == old.tobytes()


def test_a_self_test_passes_only_if_it_comes_intact():
    bucket, store = Bucket.self_test(), WeightStore()
    store.receive(1, ref := SimpleNamespace(fetch=lambda _: bucket))
    bucket.data[-1] ^= 1
    with pytest.raises(TransportError, match="self-test"):
        store.receive(1, ref)


def test_a_model_that_follows_an_adapter_is_not_held_twice():
    adapter, model = noise(1 << 16), noise(1 << 22, 1)
    before = stored_bytes(os.getpid())
    stage(store := WeightStore(), 1, adapter)
    store.seal(1, NO_SPANS)
    stage(store, 2, model)
    assert image_of(store, 2) == model.tobytes()
    assert stored_bytes(os.getpid()) - before < 1.1 * len(model)
    assert image_of(store, 1)[: len(adapter)] == adapter.tobytes()
    assert image_of(store, 2) == model.tobytes()
