import copy

import pytest
import torch

from fleet import PublishRejected
from fleet.weights.export import Exporter
from tests.support.models import save, tiny_model
from tests.support.weights import assert_same, received

peft = pytest.importorskip("peft")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def adapted(config):
    model = peft.get_peft_model(tiny_model("qwen3_moe"), config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    return Exporter(save(tiny_model("qwen3_moe"), tmp_path_factory.mktemp("moe")))


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["v_proj"], "use_dora": True, "trainable_token_indices": [3]},
        {"target_modules": [], "target_parameters": EXPERTS},
    ],
)
def test_adapters_arrive_merged_and_the_trainer_is_left_as_it_was(exporter, options):
    model = adapted(peft.LoraConfig(**options))
    before, merged = copy.deepcopy(model.state_dict()), copy.deepcopy(model).merge_and_unload()
    arrived = received(exporter, torch.nn.DataParallel(torch.compile(model)))
    assert_same(arrived, received(exporter, merged))
    assert_same(dict(model.state_dict()), dict(before))
    base = received(exporter, tiny_model("qwen3_moe"))
    assert any(not base[name].equal(tensor) for name, tensor in arrived.items())


def test_disabled_adapters_are_left_out(exporter):
    model = adapted(peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    with model.disable_adapter():
        assert_same(received(exporter, model), received(exporter, tiny_model("qwen3_moe")))


def test_a_learned_prompt_is_refused(exporter):
    model = adapted(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(PublishRejected, match="cannot be merged"):
        received(exporter, model)
