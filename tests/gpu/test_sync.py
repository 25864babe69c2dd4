"""From a trainer's tensors to an engine's parameters, through stores in other processes."""

import numpy as np
import pytest
import torch

from fleet.bench.rig import HERE, Loader, rig
from fleet.engine.audit.ledger import Ledger
from fleet.engine.audit.weights import LiveWeights
from fleet.errors import PublishRejected
from fleet.sync.export import Part
from fleet.sync.image import MappedImage
from fleet.sync.manifest import Entry

SHAPES = {"a": (1024, 1024), "b": (3, 7), "c": (515, 2048), "d": (4096,)}
MANIFEST = {name: Entry("bfloat16", 2, shape) for name, shape in SHAPES.items()}
NBYTES = sum(2 * torch.Size(shape).numel() for shape in SHAPES.values())


def weights_on(device, dtype=torch.bfloat16):
    return {name: torch.randn(shape, device=device, dtype=dtype) for name, shape in SHAPES.items()}


def publish(fleet, weights):
    """Returns what was sent, once every store is seen to hold exactly that."""
    sent = fleet.send(Part.all_of(*item) for item in weights.items())
    paths = fleet.seal()
    assert paths.keys() == fleet.stores.keys()
    for path in paths.values():
        image = MappedImage(path, fleet.layout)
        assert all(image.tensor(name).equal(weights[name].bfloat16().cpu()) for name in SHAPES)
    return sent


def stepped(weights):
    for tensor in weights.values():
        tensor.view(torch.int16).add_(torch.rand_like(tensor) < 0.02)
    return weights


class MissingOne:
    """A store that takes no part in broadcasts, and claims that it did."""

    def __init__(self, store):
        self.begin, self.seal, self.keep = store.begin, store.seal, store.keep
        self.receive = lambda number, ref: hasattr(ref, "rendezvous") or store.receive(number, ref)


@pytest.fixture(scope="module")
def one_node(device):
    with rig(MANIFEST, device, bucket_mib=2) as fleet:
        yield fleet


def test_a_nodes_own_store_takes_whole_weights_and_then_deltas(one_node, device):
    sent = publish(one_node, weights_on(device, torch.float32))
    assert (sent.transport, sent.failure) == ("ipc" if device == "cuda" else "object_store", None)
    assert publish(one_node, weights := weights_on(device)).bytes == NBYTES
    assert publish(one_node, stepped(weights)).bytes < NBYTES / 25
    assert publish(one_node, weights).bytes < NBYTES / 1000


def test_a_value_that_is_not_finite_is_named(one_node, device):
    (weights := weights_on(device))["c"][-1, -1] = torch.nan
    with pytest.raises(PublishRejected, match="c holds non-finite"):
        publish(one_node, weights)


def test_other_nodes_get_a_broadcast_and_the_rest_another_way_once_it_fails(device):
    with rig(
        MANIFEST, device, "there", "yonder", bucket_mib=2, seconds=20 if device == "cuda" else 4
    ) as fleet:
        publish(fleet, weights := weights_on(device))
        for sent in publish(fleet, stepped(weights)), publish(fleet, weights_on(device)):
            assert sent.failure is None
            assert sent.transport == ("nccl" if device == "cuda" else "collective")
        fleet.stores["yonder"] = MissingOne(fleet.stores["yonder"])
        assert "the broadcast failed" in publish(fleet, weights_on(device)).failure
        assert publish(fleet, weights).transport == "object_store"


def test_parameters_follow_the_store_and_a_flipped_bit_shows(one_node, device, caplog):
    publish(one_node, weights := weights_on(device))
    engine = Loader(one_node.seal()[HERE], one_node.layout, [["a", "b"], ["d", "c"]], device)
    assert engine.load(one_node.sums) == []
    if device == "cuda":
        engine.source.pin()
        assert engine.source.image.data.is_pinned(), caplog.text
    publish(one_node, stepped(weights))
    assert engine.load(one_node.sums) == []
    assert engine.model[1].weight.equal(torch.cat([weights["d"], weights["c"].flatten()]))
    assert engine.load(one_node.sums ^ np.uint64([0, 1, 0, 0])) == [1]

    tensors = {(name, "weight"): layer.weight for name, layer in engine.model.named_children()}
    live = LiveWeights(engine.model, tensors, [])
    assert [*live.damage()] == []
    engine.model[1].weight.view(torch.int16)[-1] ^= 1
    assert [*live.damage()] == ["1.weight has changed since it was loaded"]


def test_a_derived_tensor_that_a_load_leaves_out_is_found(device):
    tensors = {("layer", "scales"): torch.rand(512, device=device)}
    tensors["layer", "packed"] = torch.randint(256, [1 << 20], device=device, dtype=torch.uint8)
    live = LiveWeights(torch.nn.Module(), tensors, [])
    live.before_scrambled_load(tensors)
    scrambled = {place: tensor.flip(0) for place, tensor in tensors.items()}
    assert [*live.after_scrambled_load(scrambled)] == []
    for written, other in zip(tensors, reversed(tensors), strict=True):
        live.poison(tensors)
        tensors[written].fill_(1)
        (fault,) = live.unwritten(tensors)
        assert fault.startswith(f"{'.'.join(other)} was not written")


def test_the_ledger_sees_copies_to_the_device(device):
    target, ledger = torch.zeros(4, device=device), Ledger()
    with ledger:
        given = dict(ledger.receive((name, torch.ones(4)) for name in ("once", "twice", "never")))
        for name in "once", "twice", "twice":
            target.copy_(given[name])
    faults = [fault for _, fault in ledger.faults()]
    assert faults == ["never was never consumed", "twice was consumed twice"]
