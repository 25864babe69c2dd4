from types import SimpleNamespace

import pytest
import torch

from fleet.engine.audit.addresses import reachable_tensors
from fleet.engine.audit.weights import LiveWeights

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


class Layer(torch.nn.Module):
    """Its kernel keeps packed bytes, a scale for each expert, a constant and a workspace."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.checkpoint = torch.randn(8, 64, 64).tolist()
        self.weight = torch.nn.Parameter(torch.zeros(8, 64, 64, device=device), False)
        self.kernel = SimpleNamespace(
            packed=torch.zeros(8, 64, 64, dtype=torch.uint8, device=device).mT,
            scales=torch.zeros(8, device=device),
            alpha=torch.full([8], 4.0, device=device),
            workspace=torch.randn(4096, device=device),
        )
        self.load()

    def load(self, factor=1, experts=slice(None), scales=slice(None)):
        self.weight.copy_(factor * torch.tensor(self.checkpoint))
        self.kernel.packed[experts] = (50 * self.weight[experts]).abs().byte()
        self.kernel.scales[scales] = self.weight.amax((1, 2))[scales]

    def tensors(self):
        return reachable_tensors(self, self.weight.device)


def surveyed(layer):
    live = LiveWeights(layer, layer.tensors(), [])
    layer.kernel.workspace.normal_()
    live.before_scrambled_load(layer.tensors())
    layer.load(0.5)
    return live, list(live.after_scrambled_load(layer.tensors()))


def reloaded(live, layer, **options):
    live.poison(layer.tensors())
    layer.load(**options)
    unwritten = list(live.unwritten(layer.tensors()))
    live.commit(layer.tensors())
    return unwritten


@pytest.fixture(params=DEVICES)
def layer(request):
    return Layer(request.param)


def test_a_sound_load_passes_though_it_changes_nothing_and_constants_are_spared(layer):
    live, stale = surveyed(layer)
    assert (stale, reloaded(live, layer), reloaded(live, layer)) == ([], [], [])
    layer.kernel.workspace.normal_()
    assert [*live.damage(), *live.differences_from_cold()] == []
    assert layer.kernel.alpha.tolist() == [4] * 8


@pytest.mark.parametrize(("left", "name"), [("experts", "packed"), ("scales", "scales")])
@pytest.mark.parametrize("written", [slice(1, None), slice(7)])
def test_one_expert_that_a_conversion_passes_over_is_found(layer, left, name, written):
    live, _ = surveyed(layer)
    (fault,) = reloaded(live, layer, **{left: written})
    assert fault.startswith(f"kernel.{name} was not written")


def test_a_layer_that_a_publish_does_not_carry_keeps_its_weights(layer):
    live, _ = surveyed(layer)
    reloaded(live, layer)
    live.poison(layer.tensors())
    assert [*live.unwritten(layer.tensors(), left_alone={""}), *live.damage()] == []


@pytest.mark.parametrize("kind", [torch.clone, lambda values: torch.nn.Parameter(values.clone())])
def test_a_copy_that_no_load_ever_writes_is_found_at_the_start(layer, kind):
    layer.first, layer.unused_workspace = kind(layer.weight[3]), layer.weight[4].clone()
    assert surveyed(layer)[1] == ["first looks like weights, but no load writes it"]


def test_a_reload_must_give_the_cold_starts_bytes(layer):
    live, _ = surveyed(layer)
    layer.checkpoint[0][0][0] += 1e-6
    reloaded(live, layer)
    assert next(live.differences_from_cold()).startswith("weight differs from what the cold start")


@pytest.mark.parametrize("name", ["weight", "kernel.packed", "kernel.scales"])
def test_damage_is_named_wherever_the_kernel_reads(layer, name):
    live, _ = surveyed(layer)
    reloaded(live, layer)
    layer.tensors()["", name][-1] += 1
    assert list(live.damage()) == [f"{name} has changed since it was loaded"]
