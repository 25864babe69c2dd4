from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet import FleetError
from fleet.weights.buckets import pack
from fleet.weights.store import WeightStore


def stage(store, ticket, pieces, size=4):
    store.begin(ticket, sum(len(data) for _, data in pieces))
    for bucket in pack(((at, np.frombuffer(data, np.uint8)) for at, data in pieces), size):
        assert len(bucket.data) <= size
        store.write(ticket, bucket)
    return Path(store.seal(ticket))


@given(st.lists(st.binary(max_size=40), max_size=8), st.integers(1, 50), st.randoms())
def test_tensors_in_any_order_and_buckets_of_any_size_give_the_image(tensors, size, random):
    pieces = [(len(b"".join(tensors[:index])), data) for index, data in enumerate(tensors)]
    random.shuffle(pieces)
    store = WeightStore()
    assert stage(store, 1, pieces, size).read_bytes() == b"".join(tensors)
    store.discard()


def test_a_store_on_disk_leaves_no_file(tmp_path):
    image = stage(store := WeightStore(str(tmp_path)), 1, [(0, b"bytes")])
    assert (image.read_bytes(), image.readlink().parent) == (b"bytes", tmp_path)
    assert not list(tmp_path.iterdir())
    store.discard()


def test_the_committed_image_outlives_a_discarded_one_but_not_the_next_commit():
    store = WeightStore()
    first = stage(store, 1, [(0, b"first")])
    store.commit(1)
    second = stage(store, 2, [(0, b"second")])
    store.discard()
    assert (first.read_bytes(), second.exists()) == (b"first", False)
    stage(store, 3, [(0, b"third")])
    store.commit(3)
    assert not first.exists()


def test_an_image_with_a_bucket_missing_is_not_sealed():
    store = WeightStore()
    store.begin(1, 8)
    store.write(1, next(pack([(0, np.zeros(8, np.uint8))], 4)))
    with pytest.raises(FleetError, match="off by 4 bytes"):
        store.seal(1)


def test_a_late_bucket_of_an_abandoned_publish_is_refused():
    store = WeightStore()
    store.begin(2, 4)
    with pytest.raises(FleetError, match="publish 1 is not the one being staged"):
        store.write(1, next(pack([(0, np.zeros(4, np.uint8))], 4)))
