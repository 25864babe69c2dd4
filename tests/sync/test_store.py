from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet import FleetError
from fleet.sync.buckets import pack
from fleet.sync.digests import digest
from fleet.sync.manifest import Entry
from fleet.sync.store import WeightStore


def stage(store, publish_id, pieces, size=4, lose=None):
    store.begin(publish_id, sum(len(data) for _, data in pieces))
    buckets = pack(((at, np.frombuffer(data, np.uint8)) for at, data in pieces), size)
    for index, bucket in enumerate(buckets):
        assert len(bucket.data) <= size
        if index != lose:
            store.write(publish_id, bucket)
    manifest = {f"t{i}": Entry("uint8", (), at, len(data)) for i, (at, data) in enumerate(pieces)}
    digests = {f"t{i}": digest(data) for i, (_, data) in enumerate(pieces)}
    return Path(store.verify(publish_id, manifest, digests))


@given(st.lists(st.binary(max_size=40), max_size=8), st.integers(1, 50), st.randoms())
def test_tensors_in_any_order_and_buckets_of_any_size_give_the_image(tensors, size, random):
    tensors = [b"!", *tensors]
    pieces = [(len(b"".join(tensors[:index])), data) for index, data in enumerate(tensors)]
    random.shuffle(pieces)
    store = WeightStore()
    assert stage(store, 1, pieces, size).read_bytes() == b"".join(tensors)
    store.keep([])


def test_a_store_on_disk_leaves_no_file(tmp_path):
    image = stage(store := WeightStore(str(tmp_path)), 1, [(0, b"bytes")])
    assert (image.read_bytes(), image.readlink().parent) == (b"bytes", tmp_path)
    assert not list(tmp_path.iterdir())
    store.keep([])


def test_it_never_holds_more_than_two_images():
    store, files = WeightStore(), set()
    for publish_id in range(1, 6):
        image = stage(store, publish_id, [(0, data := bytes([publish_id]) * (9 - publish_id))])
        store.keep([publish_id])
        assert image.read_bytes() == data
        files.add(image.stat().st_ino)
    assert len(files) == 2


def test_an_unfinished_image_is_freed():
    (store := WeightStore()).begin(1, 4)
    image = Path(f"/proc/self/fd/{store._images[1]}")
    store.keep([])
    assert not image.exists()


def test_an_image_with_a_bucket_missing_names_the_tensor():
    with pytest.raises(FleetError, match="the bytes of t1 differ"):
        stage(WeightStore(), 1, [(0, b"abcd"), (4, b"efgh")], lose=1)


def test_a_late_bucket_of_an_abandoned_publish_is_refused():
    store = WeightStore()
    store.begin(2, 4)
    with pytest.raises(FleetError, match="does not hold these weights"):
        store.write(1, next(pack([(0, np.zeros(4, np.uint8))], 4)))
