import pytest
import torch
from safetensors.torch import load_file, save_file

from fleet import PublishRejected
from fleet.sync.export import Exporter
from fleet.sync.manifest import layer_order
from tests.support.models import load, save, tiny_model
from tests.support.weights import assert_same, received, through_shared_buffers

K_PROJ = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def exporter(tiny_llama):
    return Exporter(tiny_llama)


@pytest.mark.parametrize("kind", ["llama", "granitemoe", "qwen3_moe"])
def test_a_trainer_exports_what_transformers_would_save(kind, tmp_path):
    exporter = Exporter(save(tiny_model(kind), tmp_path / "first"))
    model = tiny_model(kind, seed=1)
    saved = load_file(save(model, tmp_path / "second") / "model.safetensors")
    assert_same(received(exporter, model), saved)


@pytest.mark.parametrize(
    "form",
    [
        lambda model, folder: folder,
        lambda model, folder: str(folder),
        lambda model, folder: model.float(),
        lambda model, folder: torch.nn.DataParallel(torch.compile(model)),
        lambda model, folder: model.state_dict(),
        lambda model, folder: model.named_parameters(),
        lambda model, folder: reversed(model.state_dict().items()),
    ],
)
def test_every_form_of_weights_gives_the_same_bytes(exporter, tiny_llama, form):
    weights = form(load(tiny_llama), tiny_llama)
    assert_same(received(exporter, weights), load_file(tiny_llama / "model.safetensors"))


@pytest.mark.parametrize("kind", ["mixtral", "granitemoe", "llama"])
def test_a_trainer_may_reuse_a_tensor_once_the_next_is_pulled(kind, tmp_path):
    saved = load_file(save(model := tiny_model(kind), tmp_path) / "model.safetensors")
    assert_same(received(Exporter(tmp_path), through_shared_buffers(model)), saved)


@pytest.mark.parametrize(
    ("kind", "ending"),
    [("glm4_moe", "e_score_correction_bias"), ("ernie4_5_moe", "mlp.gate.weight")],
)
def test_a_router_in_fp32_arrives_exact_though_the_checkpoint_has_bf16(kind, ending, tmp_path):
    model = load(save(tiny_model(kind).bfloat16(), tmp_path))
    ((name, router),) = [item for item in model.state_dict().items() if item[0].endswith(ending)]
    assert not router.normal_().equal(router.bfloat16().float())
    assert_same(received(Exporter(tmp_path), model)[name], router)


def test_a_checkpoint_with_old_habits_takes_a_trainer(tmp_path):
    model = tiny_model()
    stored = {name.removeprefix("model."): t.clone() for name, t in model.state_dict().items()}
    old = stored | {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    save_file(old, save(model, tmp_path) / "model.safetensors")
    del stored["lm_head.weight"]
    assert_same(received(Exporter(tmp_path), model), stored)


def test_a_head_that_the_checkpoint_unties_is_sent(tmp_path):
    model = tiny_model()
    stored = model.state_dict() | {"lm_head.weight": torch.ones(320, 128, dtype=torch.bfloat16)}
    save_file(stored, save(model, tmp_path) / "model.safetensors")
    assert_same(received(Exporter(tmp_path), stored), stored)


def test_layers_are_laid_out_in_order():
    names = ["m.layers.10.a", "m.layers.2.b", "m.layers.2.a"]
    assert sorted(names, key=layer_order) == names[::-1]


def with_value(value, dtype=torch.bfloat16):
    tensor = torch.zeros(128, 128, dtype=dtype)
    tensor[100, 7] = value
    return tensor


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (K_PROJ, None, f"1 of 20 tensors are missing: {K_PROJ}"),
        (K_PROJ, torch.zeros(64, 256), rf"{K_PROJ} has shape \[64, 256\], not \[128, 128\]"),
        (K_PROJ, with_value(torch.nan), f"{K_PROJ} holds non-finite"),
        (K_PROJ, with_value(-torch.inf), f"{K_PROJ} holds non-finite"),
        (K_PROJ, with_value(1e39, torch.float64), f"{K_PROJ} holds non-finite"),
        (K_PROJ, with_value(1, torch.int8), f"{K_PROJ} has dtype torch.int8"),
        (K_PROJ, torch.empty(128, 128, device="meta"), "cannot read the weights"),
        (K_PROJ, [1.0], "is a list, not a tensor"),
        ("lm_head.weight", torch.zeros(320, 128), "lm_head.weight differs from model.embed"),
    ],
)
def test_bad_weights_are_refused_by_name(exporter, name, tensor, message):
    weights = {
        k: v for k, v in (tiny_model().state_dict() | {name: tensor}).items() if v is not None
    }
    with pytest.raises(PublishRejected, match=message):
        received(exporter, weights)


def test_an_unknown_name_is_refused_with_the_nearest_that_is_missing(exporter):
    weights = tiny_model().state_dict()
    weights[f"policy.{K_PROJ}"] = weights.pop(K_PROJ)
    with pytest.raises(PublishRejected, match=f"no policy.{K_PROJ}. Did you mean '{K_PROJ}'"):
        received(exporter, weights)


def test_a_tensor_larger_than_a_block_is_checked_and_sent_whole(exporter):
    whole = received(exporter, weights := tiny_model().state_dict())
    assert_same(received(exporter, weights, size=200), whole)
    with pytest.raises(PublishRejected, match="non-finite"):
        received(exporter, weights | {K_PROJ: with_value(torch.inf)}, size=200)


def test_a_tensor_sent_twice_is_refused(exporter):
    with pytest.raises(PublishRejected, match=f"{K_PROJ} was sent twice"):
        received(exporter, [*tiny_model().named_parameters(), (K_PROJ, with_value(0))])


def test_an_empty_or_torn_checkpoint_is_refused(exporter, tiny_llama, tmp_path):
    with pytest.raises(PublishRejected, match=r"not a folder that holds \.safetensors"):
        received(exporter, tmp_path)
    torn = (tiny_llama / "model.safetensors").read_bytes()[:-10]
    (tmp_path / "model.safetensors").write_bytes(torn)
    with pytest.raises(PublishRejected, match="cannot read the weights"):
        received(exporter, tmp_path)


def test_a_tied_head_is_read_only_if_it_is_other_memory(exporter):
    def aliases(weights):
        return [part.alias for part in exporter.export(weights, exporter.manifest) if part.alias]

    weights = tiny_model().state_dict()
    assert aliases(weights) == []
    weights["lm_head.weight"] = weights["lm_head.weight"].clone()
    assert aliases(weights) == ["lm_head.weight"]
    assert_same(received(exporter, weights)["model.embed_tokens.weight"], weights["lm_head.weight"])


def test_a_resized_vocabulary_is_refused_with_the_remedy(exporter):
    (model := tiny_model()).resize_token_embeddings(328, mean_resizing=False)
    with pytest.raises(PublishRejected, match=r"\[328, 128\].*was resized.*start the fleet on"):
        received(exporter, model)
    with pytest.raises(PublishRejected, match=r"not \[128, 128\]$"):
        received(exporter, tiny_model().state_dict() | {K_PROJ: torch.zeros(64, 128)})
