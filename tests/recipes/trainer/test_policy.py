import copy
import math

import pytest
import torch

from fleet import ConfigError, Rollout
from fleet.config import Train
from fleet.models.matmul import ThroughFloat32
from fleet.recipes.algorithm import Example, surrogate_loss
from fleet.recipes.trainer.policy import Policy, load_model
from tests.support.models import logprobs_of, tiny_model
from tests.support.weights import assert_same

PAIRS = [([5, 6, 7, 8], [9, 10]), ([11], [12, 13, 14, 15, 16])]


def examples_for(policy, advantages=(1.0, -1.0), temperature=1.0):
    examples = []
    for (prompt, tokens), advantage in zip(PAIRS, advantages, strict=True):
        logprobs = logprobs_of(policy.model, prompt + tokens, temperature)[-len(tokens) :]
        rollout = Rollout(prompt_ids=prompt, token_ids=tokens, logprobs=logprobs)
        examples.append(Example(rollout, advantage))
    return examples


def test_the_kl_is_zero_against_the_same_model_at_the_same_temperature(tiny_llama):
    policy = Policy(load_model(tiny_llama), Train(temperature=0.5, learning_rate=0), "cpu")
    assert policy.update(examples_for(policy, temperature=0.5))["mismatch_kl"] < 1e-3
    assert policy.update(examples_for(policy, temperature=1.0))["mismatch_kl"] > 0.1


def test_an_update_favours_the_better_rollout(tiny_llama):
    policy = Policy(load_model(tiny_llama), Train(learning_rate=1e-3), "cpu")
    before = examples_for(policy)
    policy.update(before)
    better, worse = (
        sum(new.rollout.logprobs) - sum(old.rollout.logprobs)
        for old, new in zip(before, examples_for(policy), strict=True)
    )
    assert better > 0 > worse


def test_micro_batches_do_not_change_the_gradient(tiny_llama):
    policies = [Policy(load_model(tiny_llama), Train(micro_batch=size), "cpu") for size in (1, 2)]
    first, second = (p.update(examples_for(p))["grad_norm"] for p in policies)
    assert first == pytest.approx(second, rel=0.02)


def test_by_default_a_pass_is_limited_in_tokens_however_long_the_rollouts(tiny_llama):
    def example(length):
        rollout = Rollout(prompt_ids=[5], token_ids=[6] * length, logprobs=[-5] * length)
        return Example(rollout, 1.0)

    policy, shapes = Policy(load_model(tiny_llama), Train(), "cpu"), []
    policy.model.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    policy.update([*map(example, [9, 500] * 8)])
    assert shapes == [(4, 500), (4, 500), (8, 9)]


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_moe"])
def test_a_shared_prefix_is_computed_once_and_changes_no_gradient(model, request):
    folder = request.getfixturevalue(model)
    rollouts = [
        Rollout(prompt_ids=[3, 4, 5, *p], token_ids=t, logprobs=[-5] * len(t)) for p, t in PAIRS
    ]
    gradients, computed = [], []
    for size in (1, 2):
        model = (policy := Policy(load_model(folder), Train(micro_batch=size), "cpu")).model
        policy._shares_prefixes &= size == 2
        model.register_forward_pre_hook(lambda _, args: computed.append(args[0].shape))
        policy.update(list(map(Example, rollouts, [1, -1])))
        gradients.append(
            torch.cat([s["exp_avg"].flatten() for s in policy.state()["moments"].values()])
        )
    assert computed == [(1, 8), (1, 8), (1, 3), (2, 5)]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


def test_steps_too_small_for_bf16_add_up(tiny_llama):
    policy = Policy(load_model(tiny_llama), Train(learning_rate=5e-4), "cpu")
    norm = policy.model.model.norm.weight  # all ones, where BF16 moves in steps of 1/256
    examples = examples_for(policy)
    policy.update(examples)
    assert (norm == 1).all()
    for _ in range(9):
        policy.update(examples)
    assert (norm != 1).any()


def test_only_the_last_layers_are_trained_when_asked(tiny_llama):
    policy = Policy(load_model(tiny_llama), Train(layers=1, learning_rate=1e-2), "cpu")
    before = {name: tensor.clone() for name, tensor in policy.model.state_dict().items()}
    policy.update(examples_for(policy))
    changed = {n for n, t in policy.model.state_dict().items() if not t.equal(before[n])}
    assert changed == {name for name in before if ".layers.1." in name}


def test_importance_weights_are_truncated():
    logprobs = torch.tensor([-1.0, -1.0], requires_grad=True)
    sampled = torch.tensor([-1 + math.log(2), -9.0])
    surrogate_loss(logprobs, sampled, torch.ones(2), cap=2.0).backward()
    assert logprobs.grad.tolist() == pytest.approx([-0.5, -2.0])


@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_products_through_float32_are_bf16_arithmetic(kind):
    model, ids = tiny_model(kind), torch.arange(10, 40)[None]
    native = model(ids).logits
    with ThroughFloat32():
        widened = model(ids).logits
    assert widened.dtype == torch.bfloat16
    assert (widened - native).abs().median() < 0.01


def test_a_restored_policy_carries_on_as_the_saved_one_would(tiny_llama):
    saved, restored = (
        Policy(load_model(tiny_llama), Train(learning_rate=1e-3), "cpu") for _ in range(2)
    )
    examples = examples_for(saved)
    saved.update(examples)
    restored.restore(copy.deepcopy(saved.state()))
    for _ in range(2):
        assert_same(restored.model.state_dict(), saved.model.state_dict())
        for policy in (saved, restored):
            policy.update(examples)
    with pytest.raises(ConfigError, match=r"train\.layers"):
        Policy(load_model(tiny_llama), Train(layers=1), "cpu").restore(saved.state())


def test_tokens_that_the_model_did_not_write_add_nothing(tiny_llama):
    def update(tokens, logprobs, given):
        rollout = Rollout(prompt_ids=[5], token_ids=tokens, logprobs=logprobs)
        policy = Policy(load_model(tiny_llama), Train(), "cpu")
        return policy.update([Example(rollout, 1.0, given)])

    masked = update([9, 10, 11, 12], [-5.0, -5.0, 0.0, 0.0], {2, 3})
    assert masked == pytest.approx(update([9, 10], [-5.0, -5.0], ()), rel=0.02)
    between = [update([9, 10, 11], [-5.0, filler, -5.0], {1}) for filler in (0.0, -20.0)]
    assert between[0] == between[1]
