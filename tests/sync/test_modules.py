import copy

import pytest
import torch

from fleet import PublishRejected
from fleet.bench.tiny import language_model_of, save_as_released
from fleet.sync.adapter import factor_names, is_factor, module_of
from fleet.sync.export import Exporter
from tests.support.models import adapted, save, tiny_model
from tests.support.weights import assert_same, received

peft = pytest.importorskip("peft")

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def moe():
    return tiny_model("qwen3_moe")


@pytest.fixture(scope="module")
def exporter(tmp_path_factory):
    return Exporter(save(moe(), tmp_path_factory.mktemp("moe")))


def added_up(arrived):
    """In FP32, the weights that a replica computes with."""
    weights = {name: tensor.float() for name, tensor in arrived.items() if not is_factor(name)}
    for module in set(map(module_of, filter(is_factor, arrived))):
        a, b = (arrived[name].float() for name in factor_names(module))
        weights[f"{module}.weight"] += (b @ a).T if "embed" in module else b @ a
    return weights


def assert_computes_as(arrived, model):
    merged = copy.deepcopy(model).float().merge_and_unload().state_dict()
    for name, tensor in added_up(arrived).items():
        if ".experts." not in name:
            torch.testing.assert_close(tensor, merged[name], rtol=0.01, atol=0.005)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["v_proj"], "use_rslora": True, "trainable_token_indices": [3]},
        {"target_modules": ["q_proj", "o_proj"], "rank_pattern": {"o_proj": 2}, "lora_alpha": 24},
    ],
)
def test_an_adapter_arrives_beside_its_base_and_the_trainer_is_left_as_it_was(exporter, options):
    model = adapted(moe(), peft.LoraConfig(**options))
    before = copy.deepcopy(model.state_dict())
    arrived = received(exporter, torch.nn.DataParallel(torch.compile(model)))
    assert any(map(is_factor, arrived))
    assert_computes_as(arrived, model)
    assert_same(dict(model.state_dict()), dict(before))


def test_a_step_far_below_bf16s_resolution_survives(exporter):
    model = peft.get_peft_model(moe(), peft.LoraConfig(target_modules=["q_proj"]))
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=1e-5), torch.arange(32)[None]
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    name, layer = "model.layers.0.self_attn.q_proj.weight", model.model.model.layers[0]
    served = added_up(received(exporter, model))[name] - moe().state_dict()[name]
    trained = layer.self_attn.q_proj.get_delta_weight("default")
    assert (served - trained).norm() < 0.01 * trained.norm()


def test_several_active_adapters_arrive_as_one(exporter):
    model = adapted(moe(), peft.LoraConfig(target_modules=["q_proj"]))
    other = {"r": 4, "target_modules": ["q_proj", "k_proj"], "init_lora_weights": False}
    for name in "second", "inactive":
        model.add_adapter(name, peft.LoraConfig(**other))
    model.base_model.set_adapter(["default", "second"])
    assert_computes_as(received(exporter, model), model)


def test_disabled_adapters_are_left_out_and_merged_ones_count_once(exporter):
    model = adapted(moe(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    with model.disable_adapter():
        assert_same(received(exporter, model), received(exporter, moe()))
    merged = copy.deepcopy(model).merge_and_unload()
    model.merge_adapter()
    assert_same(received(exporter, model), received(exporter, merged))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "learned prompts"),
        (peft.LoraConfig(target_modules=["v_proj"], use_dora=True), r"0\.self_attn\.v_proj.*Dora"),
        (peft.LoraConfig(target_modules=["v_proj"], lora_bias=True), "lora_bias"),
        (peft.LoraConfig(target_modules=["v_proj"], init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(target_modules=["v_proj"], r=513), "rank 513"),
        (peft.LoraConfig(target_modules=[], target_parameters=EXPERTS), "routed experts"),
        (peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]), "ia3"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_what_replicas_cannot_serve_is_refused_by_name(exporter, config, cause):
    with pytest.raises(PublishRejected, match=cause):
        received(exporter, adapted(moe(), config))


@pytest.mark.parametrize("saved", [["lm_head"], ["embed_tokens"]])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_a_head_that_peft_unties_is_refused_and_the_remedy_works(tiny_llama, saved):
    exporter, options = (
        Exporter(tiny_llama),
        {"target_modules": ["q_proj"], "modules_to_save": saved},
    )
    with pytest.raises(PublishRejected, match=r"lm_head\.weight differs .* ensure_weight_tying"):
        received(exporter, adapted(tiny_model(), peft.LoraConfig(**options)))
    model = adapted(tiny_model(), peft.LoraConfig(**options, ensure_weight_tying=True))
    served = received(exporter, model)["model.embed_tokens.weight"]
    assert not served.equal(tiny_model().lm_head.weight)
    with torch.no_grad():
        assert served.equal(model.get_input_embeddings()(torch.arange(len(served))))
        assert served.T.equal(model.get_output_embeddings()(torch.eye(128).bfloat16()))


def test_an_adapter_alone_is_exported_without_reading_the_base(exporter):
    model = adapted(moe(), peft.LoraConfig(target_modules=["q_proj", "embed_tokens"]))
    factors = {name: t for name, t in received(exporter, model).items() if is_factor(name)}
    for layer in [*model.modules()]:
        for name, one in [*layer.named_parameters(recurse=False)]:
            if not one.requires_grad:
                setattr(layer, name, torch.nn.Parameter(one.to("meta"), requires_grad=False))
    assert len(factors) == 6
    assert_same(received(exporter, model, adapter_only=True), factors)


def with_lora(model=None, **options):
    return adapted(model or moe(), peft.LoraConfig(target_modules=["q_proj"], **options))


def changed(model, change):
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (moe, "needs a PEFT model with an active adapter"),
        (lambda: with_lora().state_dict(), "needs a PEFT model"),
        (lambda: changed(with_lora(), lambda m: m.merge_adapter()), "with an active adapter"),
        (
            lambda: changed(
                with_lora(), lambda m: m.model.model.layers[0].self_attn.q_proj.merge()
            ),
            r"merged into model\.layers\.0",
        ),
        (lambda: with_lora(modules_to_save=["lm_head"]), "PEFT replaces lm_head"),
        (lambda: with_lora(trainable_token_indices=[3]), r"PEFT replaces model\.embed_tokens"),
        (lambda: with_lora(bias="all"), "has bias='all'"),
        (
            lambda: changed(with_lora(), lambda m: m.model.model.norm.requires_grad_()),
            r"model\.norm\.weight is trainable",
        ),
        (lambda: with_lora(tiny_model("qwen3_moe", vocab_size=328)), "vocabulary was resized"),
        (lambda: with_lora(tiny_model("qwen3_moe", num_hidden_layers=1)), "tensors are missing"),
    ],
)
def test_an_adapter_does_not_go_alone_if_the_base_may_have_changed(exporter, make, cause):
    with pytest.raises(PublishRejected, match=cause):
        received(exporter, make(), adapter_only=True)


def test_a_vision_models_adapter_has_the_checkpoints_names_and_stays_off_the_tower(tmp_path):
    exporter = Exporter(save_as_released(tiny_model("gemma3"), tmp_path))
    arrived = received(exporter, with_lora(language_model_of(tiny_model("gemma3"))))
    assert "lora.language_model.model.layers.0.self_attn.q_proj.A" in arrived
    with pytest.raises(PublishRejected, match=r"adapter of model\.vision_tower.*exclude_modules"):
        received(exporter, with_lora(tiny_model("gemma3")))
    spared = with_lora(tiny_model("gemma3"), exclude_modules=".*vision_tower.*")
    assert received(exporter, spared).keys() == arrived.keys()
