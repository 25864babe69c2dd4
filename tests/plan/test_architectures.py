import json
from importlib import metadata

import pytest

from fleet.config import load_config
from fleet.errors import ConfigError
from fleet.plan import make_plan
from tests.support.sizes import DEFAULT_SIZES

OWN_CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.NovelForCausalLM"}}


@pytest.fixture
def folder(tmp_path):
    def folder(kind, name, **keys):
        config = DEFAULT_SIZES | keys | {"model_type": kind, "architectures": [name]}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "model.safetensors").touch()
        return tmp_path

    return folder


def plan(model, *overrides):
    config = {"model": model, "device": "cpu", "pools": {"a": {}}, "train": None}
    return make_plan(load_config(config, overrides))


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("bert", "BertForMaskedLM", "no head that predicts tokens"),
        ("llama", "LlamaModel", "no head that predicts tokens"),
        ("qwen3", "Qwen3ForSequenceClassification", "no head that predicts tokens"),
        ("novel", "NovelForCausalLM", "neither it nor transformers has such a class"),
        ("../auto", "NovelForCausalLM", "neither it nor transformers has such a class"),
        ("codegen", "CodeGenForCausalLM", "cannot take vLLM's attention"),
        ("jamba", "JambaForCausalLM", "needs a GPU: vLLM has no Mamba 1"),
        ("kimi_linear", "KimiLinearForCausalLM", "needs a GPU"),
        ("olmo_hybrid", "OlmoHybridForCausalLM", "needs a GPU"),
    ],
)
def test_a_model_that_vllm_cannot_run_is_refused(folder, tiny_llama, kind, name, message):
    with pytest.raises(ConfigError, match=f"^model: .*{name}.*{message}"):
        plan(folder(kind, name))
    with pytest.raises(ConfigError, match=f"^pools.judge.model: .*{message}"):
        plan(tiny_llama, f"pools.judge.model={folder(kind, name)}")


@pytest.mark.parametrize(
    ("kind", "name", "override"),
    [
        ("jamba", "JambaForCausalLM", "device=cuda"),
        ("qwen3_5", "Qwen3_5ForConditionalGeneration", "lora.rank=8"),
        ("smollm3", "SmolLM3ForCausalLM", "lora.rank=8"),
        ("helium", "HeliumForCausalLM", "train.steps=1"),  # on the Transformers backend
        ("novel", "NovelForCausalLM", "engine.hf_overrides.architectures=[LlamaForCausalLM]"),
    ],
)
def test_a_model_that_it_can_run_is_planned(folder, kind, name, override):
    assert plan(folder(kind, name), override).pools


@pytest.mark.parametrize("named", [("novel", "NovelForCausalLM"), ("novel", "Qwen2ForCausalLM")])
def test_a_model_with_its_own_code_needs_trust_and_another_trainer(folder, named):
    model, trust = folder(*named, **OWN_CODE), "engine.trust_remote_code=true"
    with pytest.raises(ConfigError, match=r"Set engine\.trust_remote_code"):
        plan(model)
    assert plan(model, trust).pools
    with pytest.raises(ConfigError, match="train: the built-in trainer cannot load"):
        plan(model, trust, "train.steps=1")


def test_another_packages_plugin_may_bring_the_model(folder, monkeypatch):
    plugin = metadata.EntryPoint("novel", "novel:register", "vllm.general_plugins")
    monkeypatch.setattr(metadata, "entry_points", lambda group: [plugin])
    assert plan(folder("novel", "NovelForCausalLM")).pools


def test_lora_is_refused_where_vllm_has_none_but_for_a_frozen_pool(folder, tiny_llama):
    gpt2 = folder("gpt2", "GPT2LMHeadModel")
    with pytest.raises(ConfigError, match="lora: vLLM serves no adapters on GPT2LMHeadModel"):
        plan(gpt2, "lora.rank=8")
    assert plan(tiny_llama, "lora.rank=8", f"pools.judge.model={gpt2}").pools
