"""LoRA in the built-in trainer. test_sharded.py has it under FSDP2."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file

from fleet import ConfigError, Rollout
from fleet.config import DEFAULT_CONFIG, Train, load_config
from fleet.config.schema import Lora
from fleet.plan import make_plan, memory
from fleet.recipes.algorithm import Example, divergence
from fleet.recipes.trainer.adapter import name_base, with_adapter
from fleet.recipes.trainer.policy import Policy, load_model
from fleet.recipes.trainer.worker import TrainerWorker
from fleet.sync.adapter import module_of
from fleet.sync.modules import tensors_of
from tests.support.models import logprobs_of, save, tiny_model
from tests.support.weights import assert_same

LORA, SEQUENCE = Lora(rank=4, alpha=8), [5, 6, 7, 8, 9]
EXAMPLES = [
    Example(Rollout(prompt_ids=[5, 6, 7], token_ids=[8, 9], logprobs=[-6.0] * 2), 1.0),
    Example(Rollout(prompt_ids=[5, 6, 7], token_ids=[10], logprobs=[-6.0]), -1.0),
]
ATTENTION = {f"self_attn.{letter}_proj" for letter in "qkvo"}
MLP = {f"mlp.{name}_proj" for name in ("gate", "up", "down")}


def policy_of(folder, seed=0, **settings):
    model = with_adapter(load_model(folder), LORA, settings.get("layers"), seed)
    return Policy(model, Train(learning_rate=1e-2, **settings), "cpu")


def adapted_in(model, layer):
    modules = map(module_of, tensors_of(model).factors)
    return {name.partition(mark)[2] for name in modules if (mark := f".layers.{layer}.") in name}


def test_only_the_adapter_learns_and_only_it_has_optimizer_state(tiny_llama):
    policy = policy_of(tiny_llama)
    base, before = load_model(tiny_llama), logprobs_of(policy.model, SEQUENCE)
    assert before == logprobs_of(base, SEQUENCE)
    policy.update(EXAMPLES, 1)
    assert sum(logprobs_of(policy.model, SEQUENCE)[-2:]) > sum(before[-2:]) + 1
    published = tensors_of(policy.model)
    assert_same({name: published[name] for name in base.state_dict()}, base.state_dict())

    plan = make_plan(load_config(DEFAULT_CONFIG, [f"model={tiny_llama}", "lora.rank=4"]))
    values = sum(map(torch.numel, policy.optimizer.masters))
    assert plan.trainer.state_bytes == memory.weights(plan.model.shape) + 18 * values


def test_the_seed_alone_decides_how_it_starts(tiny_llama):
    def start(seed):
        torch.rand(1)
        return policy_of(tiny_llama, seed).optimizer.masters[0]

    assert start(1).equal(start(1)) and not start(1).equal(start(2))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("llama", ATTENTION | MLP),
        ("gemma3", ATTENTION | MLP),
        ("qwen3_moe", ATTENTION),
        ("granitemoe", ATTENTION),
        ("falcon_h1", ATTENTION | {name.replace("mlp", "feed_forward") for name in MLP}),
        ("glm4_moe", ATTENTION | {name.replace(".", ".shared_experts.") for name in MLP}),
        (
            "llama4_text",
            {"self_attn.v_proj", "self_attn.o_proj"}
            | {name.replace("mlp", "feed_forward.shared_expert") for name in MLP},
        ),
    ],
)
def test_it_leaves_alone_what_vllm_cannot_adapt(kind, expected):
    model = with_adapter(tiny_model(kind), LORA, None, 0)
    assert adapted_in(model, 1) == expected
    assert not [name for name in tensors_of(model).factors if "vision" in name]
    Policy(model, Train(), "cpu").update(EXAMPLES, 1)


def test_a_model_with_nothing_to_adapt_is_refused():
    with pytest.raises(ConfigError, match=r"^lora: the layers to train have no linear layer"):
        with_adapter(tiny_model("gpt2"), LORA, None, 0)


def test_layers_limits_it_to_the_last_ones(tiny_llama):
    policy = policy_of(tiny_llama, layers=1)
    assert (adapted_in(policy.model, 0), adapted_in(policy.model, 1)) == (set(), ATTENTION | MLP)
    assert all(".lora_" in name for name in policy.optimizer.state["masters"])


def test_it_resumes_exactly_and_the_reference_stays_the_model_without_it(tiny_llama, tmp_path):
    saved, restored = (policy_of(tiny_llama, kl_weight=0.1) for _ in range(2))
    saved.update(EXAMPLES, 1)
    saved.save(tmp_path, 1)
    assert restored.restore(tmp_path) == 1
    models = saved.model, load_model(tiny_llama)
    pair = (torch.tensor(logprobs_of(model, SEQUENCE)[-2:]) for model in models)
    expected = divergence(*pair).mean().item()
    first, second = (policy.update(EXAMPLES[:1], 2) for policy in (saved, restored))
    assert first == second and first["reference_kl"] == pytest.approx(expected, rel=0.05)
    assert_same(restored.model.state_dict(), saved.model.state_dict())
    with pytest.raises(ConfigError, match=r"another train\.layers or lora"):
        Policy(load_model(tiny_llama), Train(), "cpu").restore(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "glm4_moe", "qwen3_vl"])
def test_peft_loads_a_checkpoint(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    layers = {"num_hidden_layers": 3}  # with so many targets, PEFT would shorten their names
    base, folder = save(tiny_model(kind, **layers), tmp_path / "base"), tmp_path / "saved"
    overrides = [f"model={base}", "device=cpu", "lora.rank=4", "train.learning_rate=0.01"]
    worker = TrainerWorker(make_plan(load_config(DEFAULT_CONFIG, overrides)), 0)
    worker.load()
    worker.attach(None)
    worker.update(EXAMPLES, 1)
    worker.save(folder, 1)
    (weights,) = folder.glob("*.safetensors")
    assert all(".lora_" in name for name in load_file(weights))
    expected = logprobs_of(worker._policy.model, SEQUENCE)
    for loaded in (
        PeftModel.from_pretrained(load_model(base), folder),
        AutoPeftModelForCausalLM.from_pretrained(folder),
    ):
        assert logprobs_of(loaded, SEQUENCE) == pytest.approx(expected, abs=0.1)
        assert tensors_of(loaded).factors == tensors_of(worker._policy.model).factors
    assert logprobs_of(load_model(base), SEQUENCE) != pytest.approx(expected, abs=0.5)


def test_a_checkpoint_names_a_hub_model_and_its_commit(tiny_llama, tmp_path):
    policy = policy_of(tiny_llama)
    name_base(policy.model, "example/tiny", "a" * 40)
    policy.save(tmp_path, 0)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("example/tiny", "a" * 40)
    assert str(tiny_llama) not in (tmp_path / "README.md").read_text()


def test_its_default_learning_rate_is_ten_times_as_high():
    def rate(*overrides):
        config = load_config(DEFAULT_CONFIG, ["lora.rank=16", *overrides])
        assert load_config(config) == config
        return config.train.learning_rate

    assert (rate(), rate("task.dataset=a.csv"), rate("train.learning_rate=3e-6")) == (
        1e-4,
        1e-5,
        3e-6,
    )
