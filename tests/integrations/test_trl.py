"""TRL's own trainer on a tiny model, over a fleet whose rollouts are scripted."""

from contextlib import contextmanager
from itertools import cycle
from math import nan
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset

from fleet import Batch, ErrorKind, Rollout, attach_trl

trl = pytest.importorskip("trl")


class Fleet:
    """A reply is one token, and token 9 fails."""

    def __init__(self, replies):
        self.replies, self.logged, self.prompts = cycle(replies), {}, []
        self.log, self.calls = self.logged.update, []

    @contextmanager
    def trainer_turn(self):
        self.calls.append("sleep")
        yield
        self.calls.append("end")

    def log_rewards(self, rollouts, rewards):
        self.rewards = rewards

    def status(self):
        return SimpleNamespace(version=0, replicas=[SimpleNamespace(pool="judge", frozen=True)])

    def publish(self, model):
        self.calls.append("publish")

    def generate(self, prompts, sampling, **_):
        self.prompts += prompts
        self.calls.append("generate")
        rollouts = [
            Rollout(
                prompt_ids=prompt,
                token_ids=[token],
                logprobs=[-5.0],
                weight_versions=[0],
                error=ErrorKind.TIMEOUT if token == 9 else None,
            )
            for prompt, token in zip(prompts, self.replies, strict=False)
        ]
        return Batch(rollouts=rollouts)


@pytest.fixture
def attached(tiny_llama, tmp_path):
    def attached(fleet, worth, prompts=("a", "b"), pool=None, more=(), **options):
        def reward(completion_ids, **_):
            return [worth.get(ids[0]) for ids in completion_ids]

        sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
        options = {"max_steps": 1, **sizes, **options}
        settings = trl.GRPOConfig(tmp_path, num_generations=4, use_cpu=True, bf16=False, **options)
        rows = Dataset.from_dict({"prompt": list(prompts)})
        trainer = trl.GRPOTrainer(str(tiny_llama), [reward, *more], settings, rows, rows)
        attach_trl(trainer, fleet, pool=pool)
        return trainer

    return attached


@pytest.mark.parametrize("unscored", [None, float("nan"), float("inf")])
def test_a_completion_without_a_reward_earns_the_worst_of_its_group(attached, unscored):
    trainer = attached(fleet := Fleet([1, 2, 3, 9]), {1: 1.0, 2: -2.0, 3: unscored})
    trainer.train()
    best, worst, crashed, failed = trainer._logs["advantages"]
    assert best > failed == 0 > worst == crashed
    assert fleet.logged.pop("scoring_seconds") > 0 and fleet.logged.pop("train_seconds") > 0
    assert fleet.logged.pop("entropy") > 1 and fleet.logged.pop("mismatch_kl") > 0
    assert fleet.logged == {"reward_mean": -1, "reward_errors": 1, "no_signal_fraction": 0}
    assert [one.value for one in fleet.rewards] == pytest.approx([1, -2, -2, nan], nan_ok=True)
    assert [one.advantage for one in fleet.rewards] == [best, worst, crashed, None]
    assert [bool(one.error) for one in fleet.rewards] == [False, False, True, False]
    assert fleet.rewards[0].parts == {"reward": 1}


def test_the_steps_entropy_and_kl_are_logged_before_its_publish(attached):
    trainer = attached(fleet := Fleet([1, 2, 1, 9]), {1: 1.0, 2: 0.0}, ["a"], logging_steps=1)
    ids = torch.tensor([trainer.processing_class("a").input_ids])
    gaps = trainer.model(ids).logits[0, -1].float().log_softmax(-1)[[1, 2, 1]] + 5
    seen = []
    fleet.publish = lambda _: seen.append(dict(fleet.logged))
    trainer.train()
    assert seen[1]["mismatch_kl"] == pytest.approx((gaps.exp() - 1 - gaps).mean().item(), rel=0.02)
    assert seen[1]["entropy"] == pytest.approx(trainer.state.log_history[0]["entropy"])


def test_reward_functions_of_one_name_keep_their_parts(attached):
    trainer = attached(
        fleet := Fleet([1]), {1: 1.0}, more=[lambda **_: [2] * 4, lambda **_: [3] * 4]
    )
    trainer.train()
    assert fleet.rewards[0].parts == {"reward": 1, "<lambda> 2": 2, "<lambda> 3": 3}


def test_an_evaluation_divides_by_all_the_completions_of_all_its_batches(attached):
    trainer = attached(fleet := Fleet([1, 1, 3, 9, 2, 2, 2, 1]), {1: 1.0, 2: 0.0})
    for _ in range(2):
        trainer.evaluate()
        assert fleet.logged == {"eval_reward_mean": 3 / 8, "eval_reward_errors": 1}


def test_each_step_trains_in_the_trainers_turn_even_on_earlier_rollouts(attached):
    attached(fleet := Fleet([1, 2]), {1: 1.0, 2: 0.0}, max_steps=2, num_iterations=2).train()
    assert fleet.calls == ["publish", "generate", *["sleep", "end", "publish"] * 2]


def test_an_unfinished_message_is_continued(attached):
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It is"}]
    trainer = attached(fleet := Fleet([1]), {1: 1.0}, [chat])
    trainer.evaluate()
    assert trainer.processing_class.decode(fleet.prompts[0]) == "<user>Q<assistant>It is"


def test_a_frozen_pool_is_refused(attached):
    with pytest.raises(ValueError, match="the pool judge is frozen"):
        attached(Fleet([1]), {}, pool="judge")
