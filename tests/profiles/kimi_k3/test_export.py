"""Publishing to a checkpoint whose routed experts are packed, as the miniature's are."""

import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from fleet import PublishRejected
from fleet.profiles import PROFILES
from fleet.profiles.kimi_k3 import miniature
from fleet.sync.export import Exporter
from tests.support.compressed import compress
from tests.support.weights import assert_same, received

W1 = "model.layers.1.block_sparse_moe.experts.3.w1.weight"


@pytest.fixture(scope="module")
def exporter():
    return Exporter(miniature.cached(), PROFILES["kimi_k3"])


@pytest.fixture
def weights():
    return miniature.random_twin(seed=1).state_dict()


def test_bf16_experts_arrive_packed_under_the_checkpoints_names(exporter, weights):
    arrived = received(exporter, weights)
    assert arrived.keys() == load_file(miniature.cached() / "model.safetensors").keys()
    with torch.compiler.set_stance("force_eager"):
        reference = compress(weights[W1])
    for part in ("packed", "scale"):
        assert arrived[f"language_model.{W1}_{part}"].equal(reference[f"weight_{part}"])
    bias = "model.layers.1.block_sparse_moe.gate.e_score_correction_bias"
    assert_same(arrived[f"language_model.{bias}"], weights[bias].float())


def test_packed_experts_pass_through(exporter):
    folder = miniature.cached()
    assert_same(received(exporter, folder), load_file(folder / "model.safetensors"))


def test_experts_are_streamed_one_at_a_time(exporter, weights):
    live, most = weakref.WeakSet(), 0

    def stream():
        nonlocal most
        for name, tensor in weights.items():
            live.add(copy := tensor.clone())
            most = max(most, len(live))
            yield name, copy

    received(exporter, stream())
    assert 0 < most <= 3


def test_the_vision_tower_is_neither_needed_nor_sent(tmp_path, weights):
    stored = load_file(miniature.cached() / "model.safetensors")
    vision = {"vision_tower.patch.weight": torch.ones(4)}
    save_file(stored | vision, tmp_path / "model.safetensors")
    assert received(Exporter(tmp_path, PROFILES["kimi_k3"]), weights).keys() == stored.keys()
    assert (
        received(Exporter(tmp_path, PROFILES["kimi_k3"]), weights | vision).keys() == stored.keys()
    )


def uint8(value, *shape):
    return torch.full(shape, value, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({W1: None}, f"2 of 232 tensors are missing: language_model.{W1}_packed"),
        ({W1: torch.full((256, 128), torch.nan)}, f"{W1}: cannot quantize .*non-finite"),
        ({W1: torch.zeros(128, 256)}, rf"{W1}_packed has shape \[128, 128\], not \[256, 64\]"),
        ({W1: uint8(1, 256, 128)}, f"{W1}: expected BF16"),
        ({f"{W1}_packed": uint8(1, 256, 64)}, f"{W1}_packed was sent twice"),
        (
            {W1: None, f"{W1}_packed": uint8(1, 256, 64), f"{W1}_scale": uint8(255, 256, 4)},
            f"{W1}_scale holds non-finite",
        ),
    ],
)
def test_bad_experts_are_refused_by_name(exporter, weights, changes, message):
    changed = {name: t for name, t in (weights | changes).items() if t is not None}
    with pytest.raises(PublishRejected, match=message):
        received(exporter, changed)
