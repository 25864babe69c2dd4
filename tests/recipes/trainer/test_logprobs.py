"""A pass gives the model's own logprobs and gradients, however it saves memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fleet import FleetError, Rollout
from fleet.recipes.trainer import logprobs
from fleet.recipes.trainer.logprobs import Logprobs
from tests.support.models import SIZES, tiny_model

pytestmark = pytest.mark.contract  # vLLM 0.36 comes with another version of transformers

ROLLOUTS = [
    Rollout(prompt_ids=[3, 4, 5, 6, 7], token_ids=[9, 10]),
    Rollout(prompt_ids=[3, 4, 5, 11], token_ids=[12, 13, 14, 15, 16]),
]
FAMILIES = {  # those that change their logits after the head, and those built otherwise
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4, "logits_scaling": 6.0},
    "gemma2": {"head_dim": 32, "final_logit_softcapping": 1.0, "sliding_window": 3},
    "cohere": {"logit_scale": 3.0},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},
    "gpt2": {},
    "llama4_text": {"num_local_experts": 2, "head_dim": 32, "intermediate_size_mlp": 32},
    "deepseek_v3": {"q_lora_rank": 16, "kv_lora_rank": 16},
    "gemma3": {"head_dim": 32},
}
TOWER = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 3, "image_size": 32}


def of(model, *, temperature=1.0, replay=False):
    return Logprobs(model, temperature, replay=replay, sharded=False)


def gradients(model, values):
    loss = (values * torch.arange(len(values))).sum()
    return torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)


@pytest.fixture(params=["kept", "recomputed"])
def recomputes(request, monkeypatch):
    if request.param == "recomputed":
        monkeypatch.setattr(logprobs, "KEPT_ACTIVATIONS", 0)
        monkeypatch.setattr(logprobs, "LOGIT_ROWS", 3)
    return request.param == "recomputed"


@pytest.mark.parametrize("kind", FAMILIES)
def test_it_is_what_the_models_own_forward_gives(kind, recomputes):
    torch.manual_seed(0)
    sizes = SIZES | FAMILIES[kind]
    sizes = {"text_config": sizes, "vision_config": TOWER} if kind == "gemma3" else sizes
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).eval()
    assert len(logprobs.decoder_layers(model)) == SIZES["num_hidden_layers"]
    rows = [torch.tensor([r.prompt_ids + r.token_ids[:-1]]) for r in ROLLOUTS]
    logits = [
        model(row).logits[0, -len(r.token_ids) :] for row, r in zip(rows, ROLLOUTS, strict=True)
    ]
    plain = torch.distributions.Categorical(logits=torch.cat(logits) / 0.7)
    expected = plain.log_prob(torch.tensor([t for r in ROLLOUTS for t in r.token_ids]))

    found, entropies = of(model, temperature=0.7)(ROLLOUTS)
    close = {"rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close((found, entropies), (expected, plain.entropy()), **close)
    torch.testing.assert_close(gradients(model, found), gradients(model, expected), **close)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_shared_prefix_is_computed_once_unless_it_is_short(recomputes):
    model, shapes = tiny_model(), []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    of(model)(ROLLOUTS)
    of(model)([replace(rollout, token_ids=[9] * 20) for rollout in ROLLOUTS])
    assert shapes == [(1, 3), (2, 5), (2, 24)]


def test_a_long_pass_keeps_neither_its_activations_nor_its_logits(monkeypatch):
    def kept():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.numel()) or tensor, lambda tensor: tensor
        ):
            of(model)([Rollout(prompt_ids=[3], token_ids=[4] * 600)] * 2)
        return sum(sizes) / 1200

    model = tiny_model(num_hidden_layers=4, vocab_size=8192, max_position_embeddings=1024)
    monkeypatch.setattr(logprobs, "KEPT_ACTIVATIONS", 600 * 4 * 128)
    assert kept() < 20 * 128  # for each token: the layers' inputs, and the last norm's


ROUTERS = {
    "qwen3_moe": {},
    "granitemoe": {},
    "mixtral": {},
    "ernie4_5_moe": {"moe_layer_start_index": 0},
    "glm4_moe": {"n_group": 2, "topk_group": 2},  # sigmoid, groups, and a dense first layer
}


def routed(model, experts):
    dense = getattr(model.config, "first_k_dense_replace", 0)
    layers = [[0, 0]] * dense + [experts] * (model.config.num_hidden_layers - dense)
    return [
        replace(r, routed_experts=np.array([layers] * len(r.prompt_ids + r.token_ids[1:]), "uint8"))
        for r in ROLLOUTS
    ]


@pytest.mark.parametrize("kind", ROUTERS)
def test_only_the_replayed_experts_learn_and_so_does_the_router(kind, recomputes):
    model = tiny_model(kind, **ROUTERS[kind])
    found, _ = of(model, replay=True)(routed(model, [3, 1]))
    found.sum().backward()
    trained = model.model.layers[1].named_parameters()
    named = [(name, one.grad) for name, one in trained if one.requires_grad]
    stacked = [grad for _, grad in named if grad.dim() == 3]
    assert stacked and all(g.flatten(1).any(1).tolist() == [0, 1, 0, 1] for g in stacked)
    assert all(grad.any() for name, grad in named if "gate.weight" in name or "router" in name)


def test_replaying_the_models_own_choices_changes_nothing():
    model, chosen = tiny_model("qwen3_moe"), []
    for layer in model.model.layers:
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    free, _ = of(model)(ROLLOUTS[:1])
    own = torch.stack(chosen, 1).numpy()
    replayed, _ = of(model, replay=True)([replace(ROLLOUTS[0], routed_experts=own)])
    other, _ = of(model, replay=True)([replace(ROLLOUTS[0], routed_experts=3 - own)])
    assert (replayed - free).abs().max() < 0.03 < (other - free).abs().max()


def test_an_expert_outside_the_trainers_own_group_keeps_its_weight():
    sizes = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    sizes |= {"topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}
    config = AutoConfig.for_model("deepseek_v2", **SIZES, **sizes, q_lora_rank=16, kv_lora_rank=16)
    model, weights = AutoModelForCausalLM.from_config(config).eval(), []
    model.model.layers[1].mlp.experts.register_forward_pre_hook(lambda _, a: weights.append(a[2]))
    of(model, replay=True)(routed(model, [3, 1]))
    assert weights[0].all()


def test_routing_that_cannot_be_replayed_is_an_error():
    model = tiny_model("qwen3_moe")
    with pytest.raises(FleetError, match="came without its routed experts"):
        of(model, replay=True)(ROLLOUTS)
    with pytest.raises(FleetError, match="the router of layer 0 has no top-k"):
        of(model, replay=True)(routed(model, [1, 2, 3]))
