"""A publish as far as the node's weight store."""

from contextlib import contextmanager

import torch

from fleet.engine.protocol import Image
from fleet.sync import blocks
from fleet.sync.adapter import is_factor, manifest_of
from fleet.sync.buckets import Bucket
from fleet.sync.image import MappedImage
from fleet.sync.layout import Layout
from fleet.sync.modules import tensors_of
from fleet.sync.store import WeightStore


def checked_blocks(parts, layout, tally, size=10_000):
    for filling in blocks.fill(parts, layout, lambda _: frozenset(["node"]), size):
        tally.add(checked := blocks.check(filling, layout))
        if checked.kind.nodes:
            yield checked.block._replace(data=torch.as_tensor(checked.block.data).cpu().numpy())


@contextmanager
def staged(exporter, weights, shares=(), size=10_000, adapter_only=False):
    store, weights = WeightStore(), tensors_of(weights)
    named = weights.items() if isinstance(weights, dict) else ()
    factors = {name: tuple(tensor.shape) for name, tensor in named if is_factor(name)}
    adapter = exporter.adapter_of(weights, alone=adapter_only) or manifest_of(factors)
    layout = Layout.of(exporter.manifest, shares).extended(adapter, alone=adapter_only)
    tally = blocks.Tally(layout, {} if adapter_only else exporter.tied)
    store.begin(1, layout.nbytes)
    for block in checked_blocks(exporter.export(weights, layout.manifest), layout, tally, size):
        store.write(1, Bucket.of([block]))
    path, sums = store.seal(1, layout.spans)
    assert sums.tolist() == tally.finish().tolist()
    yield Image({"node": path}, layout, sums)
    store.keep(None)


def received(exporter, weights, **options):
    """What a worker would read after this publish."""
    with staged(exporter, weights, **options) as image:
        mapped = MappedImage(image.paths["node"], image.layout)
        return {name: mapped.tensor(name) for name in image.layout.manifest}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def through_shared_buffers(model):
    """As a trainer that gathers each tensor into one buffer for its shape, and wipes it after."""
    buffers = {}
    for name, tensor in model.state_dict().items():
        buffer = buffers.setdefault(tensor.shape, torch.empty_like(tensor))
        yield name, buffer.copy_(tensor)
        buffer.zero_()
