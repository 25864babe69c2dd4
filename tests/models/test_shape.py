import json

import pytest
import torch
from transformers import AutoConfig

from fleet.bench.tiny import VISION, tiny_model
from fleet.errors import ConfigError
from fleet.models.architecture import model_class
from fleet.models.model import Model
from fleet.models.shape import Shape

FULL_SIZE = {
    "gemma3": {},
    "idefics3": {"text_config": {"model_type": "llama", "vocab_size": 128_259}},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_next": {},
    "jamba": {},
    "falcon_h1": {},
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe"] * 5 + ["attention"],
        "n_routed_experts": 64,
    },
}
HYBRIDS = ["qwen3_next", "qwen3_5", "granitemoehybrid", "nemotron_h", "lfm2", "jamba"]


def as_saved(config):
    return json.loads(config.to_json_string())


@pytest.mark.parametrize("kind", FULL_SIZE)
def test_the_parameters_of_hybrids_and_vision_models_are_roughly_right(kind):
    config = AutoConfig.for_model(kind, **FULL_SIZE[kind])
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    shape = Shape.of(as_saved(config))
    assert shape.parameters == pytest.approx(model.num_parameters(), rel=0.2)
    tower = model.get_encoder("image").num_parameters() if kind in VISION else 0
    assert shape.tower_parameters == pytest.approx(tower, rel=0.15)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_hybrid_does_not_cache_every_token_in_every_layer(kind):
    assert not Shape.of(as_saved(tiny_model(kind).config)).full_attention


def test_a_pattern_of_letters_gives_the_layers():
    keys = as_saved(AutoConfig.for_model("nemotron_h")) | {"hybrid_override_pattern": "MEM*E"}
    shape = Shape.of(keys)
    assert (shape.layers, shape.dense_layers, shape.full_attention) == (5, 3, False)


def test_what_a_part_leaves_out_is_what_transformers_takes():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    parts = {
        "text_config": text | {"model_type": "gemma3_text"},
        "vision_config": {"model_type": "siglip_vision_model"},
    }
    sparse = Shape.of(parts | {"model_type": "gemma3"})
    assert sparse == Shape.of(as_saved(AutoConfig.for_model("gemma3", **parts)))
    assert (sparse.heads, sparse.vocabulary, sparse.max_positions) == (8, 262_208, 131_072)


@pytest.mark.parametrize(
    ("kind", "message"), [("t5", "an encoder-decoder model"), ("mamba2", "no attention layers")]
)
def test_a_model_that_is_no_decoder_with_attention_is_refused(kind, message, tmp_path):
    AutoConfig.for_model(kind).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ConfigError, match=message):
        Model.find(str(tmp_path))


def test_an_adapter_is_not_taken_for_a_model(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ConfigError, match="it holds a LoRA adapter"):
        Model.find(str(tmp_path))
