"""Every family's trainer must export its checkpoint's tensors, whatever habits that has."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, Qwen2AudioConfig

from fleet import PublishRejected
from fleet.bench.tiny import TEXT, VISION, language_model_of, save_as_released
from fleet.sync.export import Exporter
from fleet.sync.naming import TransformersNaming
from tests.support.models import save, tiny_model
from tests.support.weights import assert_same, received

UNLOADED = re.compile(r"^mtp\.|^model\.layers\.2\.|\.attn\.bias$")
TOWER = re.compile("visual|vision|connector|projector")
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def released(model, folder):
    return load_file(save_as_released(model, folder) / "model.safetensors")


@pytest.mark.parametrize("kind", [*TEXT, *VISION])
def test_a_trainer_exports_the_checkpoint_but_for_draft_heads_and_cached_masks(kind, tmp_path):
    stored = released(model := tiny_model(kind), tmp_path)
    exporter = Exporter(tmp_path)
    expected = {name: tensor for name, tensor in stored.items() if not UNLOADED.search(name)}
    assert_same(received(exporter, model), expected)
    assert_same(received(exporter, tmp_path), expected)
    optional = set(filter(TransformersNaming(tmp_path).is_optional, stored))
    assert optional == {name for name in stored if TOWER.search(name) or name not in expected}


@pytest.mark.parametrize("kind", ["gemma3", "idefics3", "qwen3_5", "qwen3_5_moe"])
def test_a_text_only_trainer_gives_all_that_is_not_optional(kind, tmp_path):
    stored = released(model := tiny_model(kind), tmp_path)
    naming = TransformersNaming(tmp_path)
    if kind.startswith("qwen"):
        text = AutoModelForCausalLM.from_pretrained(tmp_path)
    else:
        text = language_model_of(model)
    given = naming.to_checkpoint(text.state_dict().items(), borrowed=False)
    assert_same(
        {name: tensor for name, tensor in given if name not in naming.tied},
        {name: tensor for name, tensor in stored.items() if not naming.is_optional(name)},
    )


def test_a_trainers_own_draft_head_is_left_out(tmp_path):
    released(model := tiny_model("glm4_moe"), tmp_path)
    exporter, weights = Exporter(tmp_path), model.state_dict()
    draft = {n.replace("layers.1.", "layers.2."): t for n, t in weights.items() if "layers.1." in n}
    assert_same(received(exporter, weights | draft), received(exporter, weights))


def test_a_further_layer_that_the_checkpoint_lacks_is_refused(tiny_llama):
    with pytest.raises(PublishRejected, match=r"the model has no model\.layers\.2\."):
        received(Exporter(tiny_llama), tiny_model(num_hidden_layers=3))


def test_buffers_that_the_checkpoint_lacks_are_left_out(tmp_path):
    file = save(model := tiny_model("glm4_moe"), tmp_path) / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items() if name != BIAS}
    save_file(stored, file)
    weights = model.state_dict() | dict(model.named_buffers())
    assert {BIAS, "model.rotary_emb.original_inv_freq"} <= weights.keys()
    assert_same(received(Exporter(tmp_path), weights), stored)


def test_a_buffer_that_the_model_no_longer_saves_is_not_asked_for(tmp_path):
    file = save(model := tiny_model("gemma3"), tmp_path) / "model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(stored | {"vision_tower.embeddings.position_ids": torch.arange(16)[None]}, file)
    assert_same(received(Exporter(tmp_path), model), stored)


def test_a_buffer_that_both_have_is_required(tmp_path):
    save(model := tiny_model("glm4_moe"), tmp_path)
    with pytest.raises(PublishRejected, match=f"missing: {BIAS}"):
        received(Exporter(tmp_path), model.named_parameters())


def with_config(folder, **keys):
    config = json.loads((file := folder / "config.json").read_text())
    file.write_text(json.dumps(config | keys))
    return folder


def test_transformers_own_class_is_used_even_if_the_checkpoints_code_is_trusted(tmp_path):
    code = {"AutoConfig": "missing.Config", "AutoModelForCausalLM": "missing.Model"}
    folder = with_config(save(model := tiny_model("deepseek_v3"), tmp_path), auto_map=code)
    exporter = Exporter(folder, trust_remote_code=True)
    assert_same(received(exporter, model), load_file(folder / "model.safetensors"))


def test_a_model_that_transformers_lacks_is_published_under_its_checkpoints_names(tmp_path):
    folder = with_config(save(tiny_model(), tmp_path), model_type="novel")
    stored = load_file(folder / "model.safetensors")
    assert_same(received(Exporter(folder), stored), stored)
    with pytest.raises(PublishRejected, match="the model has no other"):
        received(Exporter(folder), stored | {"other": torch.ones(1)})


def test_a_trainer_may_lack_an_audio_tower(tmp_path):
    tower = {"encoder_layers": 1, "d_model": 16, "encoder_attention_heads": 2, "encoder_ffn_dim": 8}
    text = tiny_model("qwen3_moe")
    config = Qwen2AudioConfig(audio_config=tower, text_config=text.config.to_dict())
    AutoModelForMultimodalLM.from_config(config).bfloat16().save_pretrained(tmp_path)
    exporter = Exporter(tmp_path)
    assert any("audio" in name for name in exporter.manifest)
    assert received(exporter, text).keys() == exporter.manifest.keys()
