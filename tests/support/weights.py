"""A publish as far as the node's weight store."""

from contextlib import contextmanager

import torch

from fleet.engine.protocol import Image
from fleet.sync.adapter import is_factor, with_adapter
from fleet.sync.buckets import pack
from fleet.sync.image import read_image
from fleet.sync.manifest import image_bytes
from fleet.sync.modules import Adapted, tensors_of
from fleet.sync.store import WeightStore


@contextmanager
def staged(exporter, weights):
    store, digests, weights = WeightStore(), {}, tensors_of(weights)
    named = weights.items() if isinstance(weights, dict | Adapted) else ()
    factors = {name: tuple(tensor.shape) for name, tensor in named if is_factor(name)}
    manifest = with_adapter(exporter.manifest, factors)
    store.begin(1, image_bytes(manifest))
    try:
        for bucket in pack(exporter.export(weights, digests, manifest), 10_000):
            store.write(1, bucket)
        yield Image({"node": store.verify(1, manifest, digests)}, manifest, digests)
    finally:
        store.keep([])


def received(exporter, weights):
    """What a worker would read after this publish."""
    with staged(exporter, weights) as image:
        return dict(read_image(image.paths["node"], image.manifest))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def through_shared_buffers(model):
    """As a trainer that gathers each tensor into one buffer for its shape, and wipes it after."""
    buffers = {}
    for name, tensor in model.state_dict().items():
        buffer = buffers.setdefault(tensor.shape, torch.empty_like(tensor))
        yield name, buffer.copy_(tensor)
        buffer.zero_()
