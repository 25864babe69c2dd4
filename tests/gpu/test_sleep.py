"""What a sleeping worker keeps, on a stand-in layer whose memory is overwritten meanwhile."""

from types import SimpleNamespace

import torch

from fleet.engine.audit.addresses import reachable_tensors
from fleet.engine.audit.sleep import KeptTensors, discard
from fleet.engine.audit.weights import LiveWeights


def test_all_but_the_loaded_weights_come_back_and_what_does_not_is_named(device):
    layer = torch.nn.Linear(64, 64, bias=False, device=device).requires_grad_(False)
    layer.register_buffer("table", torch.randn(8, 8, device=device).T[::2])
    layer.kernel = SimpleNamespace(alpha=torch.tensor(4.0, device=device), flags=layer.table > 0)

    def tensors():
        return reachable_tensors(layer, torch.device(device))

    live = LiveWeights(layer, tensors(), [])
    live.before_scrambled_load(tensors())
    layer.weight.mul_(0.5)
    live.after_scrambled_load(tensors())
    before = {place: tensor.clone() for place, tensor in tensors().items()}

    kept = KeptTensors(live.not_loaded(tensors(), left_alone=()))
    discard(tensors().values())
    assert layer.table.isnan().all()
    kept.restore()
    assert [place for place, tensor in tensors().items() if not tensor.equal(before[place])] == [
        ("", "weight")
    ]
    assert list(kept.lost(tensors())) == []
    layer.kernel.alpha.zero_()
    assert list(kept.lost(tensors())) == ["kernel.alpha is not what it was before the engine slept"]
    assert ("", "weight") in live.not_loaded(tensors(), left_alone={""})
