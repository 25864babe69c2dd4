import torch
from transformers import AutoModelForCausalLM

from fleet.models.model import fetch
from fleet.plan import find_model
from fleet.profiles.kimi_k3 import miniature
from tests.support.models import logprobs_of

SEQUENCE = list(range(10, 300, 7))


def test_a_saved_twin_is_a_model_that_computes_the_same(tmp_path):
    twin = miniature.random_twin(seed=2)
    twin.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(fetch(find_model(str(tmp_path))))
    assert logprobs_of(loaded, SEQUENCE) == logprobs_of(twin, SEQUENCE)


def test_every_node_makes_the_same_checkpoint(tmp_path, monkeypatch):
    here = (miniature.cached() / "model.safetensors").read_bytes()
    monkeypatch.setattr(miniature, "cached_assets_path", lambda *_: tmp_path)
    torch.manual_seed(5)
    assert (miniature.cached() / "model.safetensors").read_bytes() == here


def test_gradients_pass_the_rounding_to_the_experts():
    twin, ids = miniature.random_twin(seed=0), torch.tensor([SEQUENCE])
    twin(ids, labels=ids).loss.backward()
    experts = twin.model.layers[1].block_sparse_moe.experts
    assert any(expert.w1.weight.grad.any() for expert in experts)
