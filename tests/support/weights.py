"""A publish as far as the node's weight store."""

from contextlib import contextmanager

import torch

from fleet.weights.buckets import pack
from fleet.weights.image import read_image
from fleet.weights.manifest import payload_bytes
from fleet.weights.store import WeightStore


@contextmanager
def staged(exporter, weights):
    store = WeightStore()
    store.begin(1, payload_bytes(exporter.manifest))
    try:
        for bucket in pack(exporter.export(weights), 10_000):
            store.write(1, bucket)
        yield store.seal(1)
    finally:
        store.discard()


def received(exporter, weights):
    """What a worker would read after this publish."""
    with staged(exporter, weights) as image:
        return dict(read_image(image, exporter.manifest))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
