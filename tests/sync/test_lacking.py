"""What a trainer lacks comes from the checkpoint. test_sharded.py has a sharded trainer's case."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from fleet import ConfigError, PublishRejected
from fleet.models.frozen import check_frozen
from fleet.models.model import Model
from fleet.profiles import PROFILES
from fleet.sync.export import Exporter
from fleet.sync.naming import TransformersNaming
from tests.support.models import save, tiny_model
from tests.support.weights import assert_same, received

NORM = "model.norm.weight"
PARTS = ["model.eyes.0.weight", "model.eyes.1.weight", "model.ears.weight"]


class WithTowers:
    @staticmethod
    def naming(folder, stored):
        naming = TransformersNaming(folder)
        naming.is_optional = PARTS.__contains__
        return naming


def towers(value):
    return {name: torch.full((4, 4), value, dtype=torch.bfloat16) for name in PARTS}


def without(weights, *names):
    return {name: tensor for name, tensor in weights.items() if name not in names}


@pytest.fixture
def folder(tmp_path):
    file = save(tiny_model(), tmp_path / "model") / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items()} | towers(1), file)
    return file.parent


@pytest.fixture
def trained():
    return without(tiny_model(seed=1).state_dict(), "lm_head.weight")


def test_a_tower_is_the_publishs_if_it_has_one_and_else_the_checkpoints(folder, trained):
    exporter = Exporter(folder, WithTowers)
    assert_same(received(exporter, trained | towers(2)), trained | towers(2))
    assert_same(received(exporter, trained), trained | towers(1))
    eyes = without(towers(2), PARTS[2])
    assert_same(received(exporter, trained | eyes), trained | towers(1) | eyes)


def test_a_folder_may_lack_a_tower(folder, trained, tmp_path):
    saved = save(tiny_model(seed=1), tmp_path / "saved")
    assert_same(received(Exporter(folder, WithTowers), saved), trained | towers(1))


def test_half_a_tower_is_refused_unless_it_is_frozen(folder, trained):
    half = trained | without(towers(2), PARTS[0])
    with pytest.raises(PublishRejected, match=rf"missing: {PARTS[0]}\. .* weights\.frozen"):
        received(Exporter(folder, WithTowers), half)
    assert_same(received(Exporter(folder, WithTowers, ["*.eyes.0.*"]), half), towers(1) | half)


def test_only_what_is_frozen_and_lacking_stays_at_version_0(folder, trained):
    exporter = Exporter(folder, PROFILES["bf16"], ["model.e[ya]*", "*.layers.1.*"])
    stored, kept = load_file(folder / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    assert_same(received(exporter, without(trained, kept)), stored | without(trained, kept))
    with pytest.raises(PublishRejected, match=f"1 of 23 tensors are missing: {NORM}"):
        received(exporter, without(trained, kept, NORM))


def test_a_head_does_not_stand_for_its_frozen_embedding(folder):
    weights = without(tiny_model(seed=1).state_dict(), "model.embed_tokens.weight")
    with pytest.raises(PublishRejected, match=r"missing: model\.embed_tokens"):
        received(Exporter(folder, WithTowers, ["*embed*"]), weights)


@pytest.mark.parametrize("now", [towers(3), {}])
def test_a_checkpoint_that_was_overwritten_is_not_taken_for_version_0(folder, trained, now):
    received(exporter := Exporter(folder, WithTowers), trained)
    save_file(trained | now, folder / "model.safetensors")
    with pytest.raises(PublishRejected, match="no longer holds version 0's"):
        received(exporter, trained)


def test_nor_is_one_that_was_overwritten_before_its_first_read(folder, trained):
    found_at = Model.find(str(folder)).found_at
    early, late = (Exporter(folder, WithTowers, found_at=found_at) for _ in range(2))
    received(early, trained)
    os.utime(folder / "model.safetensors", (found_at + 1,) * 2)
    received(early, trained)
    with pytest.raises(PublishRejected, match="no longer holds version 0's"):
        received(late, trained)


def test_a_pattern_that_matches_nothing_is_refused(folder, tmp_path):
    message = r"weights\.frozen: 'model\.eyes' matches no tensor.*begin with: model\.ears, "
    index = {"weight_map": dict.fromkeys(PARTS, "elsewhere.safetensors")}
    check_frozen(tmp_path, ["model.eyes"])  # it has no names to go by yet
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for place in folder, tmp_path:
        check_frozen(place, ["model.eyes.*"])
        with pytest.raises(ConfigError, match=message):
            check_frozen(place, ["model.eyes.*", "model.eyes"])
    with pytest.raises(ConfigError, match=message):
        Exporter(folder, frozen=["model.eyes"])
