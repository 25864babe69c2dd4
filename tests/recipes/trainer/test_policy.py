import math

import pytest
import torch

from fleet import ConfigError, Rollout
from fleet.config import Train
from fleet.models.matmul import ThroughFloat32
from fleet.recipes.algorithm import Example
from fleet.recipes.trainer.policy import Policy, load_model
from tests.support.models import VOCABULARY, logprobs_of, tiny_model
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
    assert policy.update(examples_for(policy, temperature=0.5), 1)["mismatch_kl"] < 1e-3
    assert policy.update(examples_for(policy, temperature=1.0), 1)["mismatch_kl"] > 0.1


def test_an_update_favours_the_better_rollout(tiny_llama):
    policy = Policy(load_model(tiny_llama), Train(learning_rate=1e-3), "cpu")
    before = examples_for(policy)
    policy.update(before, 1)
    better, worse = (
        sum(new.rollout.logprobs) - sum(old.rollout.logprobs)
        for old, new in zip(before, examples_for(policy), strict=True)
    )
    assert better > 0 > worse


def test_micro_batches_do_not_change_the_gradient(tiny_llama):
    policies = [Policy(load_model(tiny_llama), Train(micro_batch=size), "cpu") for size in (1, 2)]
    first, second = (p.update(examples_for(p), 1)["grad_norm"] for p in policies)
    assert first == pytest.approx(second, rel=0.02)


def test_by_default_a_pass_is_limited_in_tokens_however_long_the_rollouts(tiny_llama):
    def example(length):
        rollout = Rollout(prompt_ids=[5], token_ids=[6] * length, logprobs=[-5] * length)
        return Example(rollout, 1.0)

    def shapes(**settings):
        policy, seen = Policy(load_model(tiny_llama), Train(**settings), "cpu"), []
        policy.model.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
        policy.update([*map(example, [9, 500] * 8)], 1)
        return seen

    assert shapes(pass_tokens=2048) == [(4, 500), (4, 500), (8, 9)]
    assert shapes(pass_tokens=400) == [*[(1, 500)] * 8, (8, 9)]
    assert shapes(micro_batch=6) == [(6, 500), (6, 500), (4, 500)]
    assert shapes(micro_batch=6, pass_tokens=2048) == [(4, 500)] * 4


def test_later_updates_of_a_batch_are_clipped_against_its_first_policy(tiny_llama):
    def update(updates):
        policy = Policy(load_model(tiny_llama), Train(updates=updates, learning_rate=3e-3), "cpu")
        return policy.update(examples_for(policy) * 4, 1), policy.optimizer.updates

    (once, first), (often, second) = update(1), update(4)
    assert (first, once["clipped_fraction"], second) == (1, 0, 4)
    assert often["clipped_fraction"] > 0.5
    assert often["mismatch_kl"] < 1e-3  # which still compares the weights that sampled


def test_the_kl_term_pulls_back_towards_the_first_weights(tiny_llama):
    def drifts(weight):
        policy = Policy(load_model(tiny_llama), Train(kl_weight=weight, learning_rate=1e-4), "cpu")
        return [policy.update(examples_for(policy), 1)["reference_kl"] for _ in range(12)]

    free, held = drifts(1e-9), drifts(10)
    assert free[0] == held[0] == 0 and held[-1] < free[-1] / 10


def test_the_schedule_sets_the_size_of_a_step(tiny_llama):
    policy = Policy(load_model(tiny_llama), Train(learning_rate=1e-3, warmup_steps=10), "cpu")
    before = policy.optimizer.masters[-1].clone()
    assert policy.update(examples_for(policy), 2)["learning_rate"] == pytest.approx(2e-4)
    assert (policy.optimizer.masters[-1] - before).abs().max() == pytest.approx(2e-4, rel=0.01)


def test_the_entropy_is_that_of_the_sampled_distribution(tiny_llama):
    policy = Policy(load_model(tiny_llama), Train(), "cpu")
    policy.model.model.norm.weight.data.zero_()
    assert policy.update(examples_for(policy), 1)["entropy"] == pytest.approx(math.log(VOCABULARY))
    assert (policy.update([], 2), policy.optimizer.updates) == ({}, 1)


def test_steps_too_small_for_bf16_add_up(tiny_llama):
    policy = Policy(load_model(tiny_llama), Train(learning_rate=5e-4), "cpu")
    norm = policy.model.model.norm.weight  # all ones, where BF16 moves in steps of 1/256
    examples = examples_for(policy)
    policy.update(examples, 1)
    assert (norm == 1).all()
    for _ in range(9):
        policy.update(examples, 1)
    assert (norm != 1).any()


def test_only_the_last_layers_are_trained_when_asked(tiny_llama):
    policy = Policy(load_model(tiny_llama), Train(layers=1, learning_rate=1e-2), "cpu")
    before = {name: tensor.clone() for name, tensor in policy.model.state_dict().items()}
    policy.update(examples_for(policy), 1)
    changed = {n for n, t in policy.model.state_dict().items() if not t.equal(before[n])}
    assert changed == {name for name in before if ".layers.1." in name}


@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_products_through_float32_are_bf16_arithmetic(kind):
    model, ids = tiny_model(kind), torch.arange(10, 40)[None]
    native = model(ids).logits
    with ThroughFloat32():
        widened = model(ids).logits
    assert widened.dtype == torch.bfloat16
    assert (widened - native).abs().median() < 0.01


def test_a_restored_policy_carries_on_as_the_saved_one_would(tiny_llama, tmp_path):
    saved, restored = (
        Policy(load_model(tiny_llama), Train(learning_rate=1e-3), "cpu") for _ in range(2)
    )
    examples = examples_for(saved)
    saved.update(examples, 1)
    saved.optimizer.save(tmp_path, 7)
    assert restored.restore(tmp_path) == 7
    for _ in range(2):
        assert_same(restored.model.state_dict(), saved.model.state_dict())
        for policy in (saved, restored):
            policy.update(examples, 1)
    with pytest.raises(ConfigError, match=r"train\.layers"):
        Policy(load_model(tiny_llama), Train(layers=1), "cpu").restore(tmp_path)


def test_tokens_that_the_model_did_not_write_add_nothing(tiny_llama):
    def update(tokens, logprobs, given):
        rollout = Rollout(prompt_ids=[5], token_ids=tokens, logprobs=logprobs)
        policy = Policy(load_model(tiny_llama), Train(), "cpu")
        return policy.update([Example(rollout, 1.0, given)], 1)

    masked = update([9, 10, 11, 12], [-5.0, -5.0, 0.0, 0.0], {2, 3})
    assert masked == pytest.approx(update([9, 10], [-5.0, -5.0], ()), rel=0.02)
    between = [update([9, 10, 11], [-5.0, filler, -5.0], {1}) for filler in (0.0, -20.0)]
    assert between[0] == between[1]


def test_a_tokens_own_advantage_is_added_to_its_rollouts(tiny_llama):
    def masters(advantage, own):
        rollout = Rollout(prompt_ids=[5], token_ids=[9, 10, 11], logprobs=[-5.0] * 3)
        policy = Policy(load_model(tiny_llama), Train(learning_rate=1e-3), "cpu")
        policy.update([Example(rollout, advantage, {1}, own)], 1)
        return torch.cat([master.flatten() for master in policy.optimizer.masters])

    mixed = masters(0.0, [1.0, 0.0, -1.0])
    assert mixed.equal(masters(2.0, [-1.0, 50.0, -3.0]))  # the second token was given
    assert not mixed.equal(masters(0.0, [-1.0, 0.0, 1.0]))
