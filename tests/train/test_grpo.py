from types import SimpleNamespace

import pytest

from fleet import Batch, ErrorKind, FleetError, PendingBatch, Rollout
from fleet.config import Train
from fleet.train.grpo import grpo
from fleet.train.tasks import Problem, Sums


def run_step(rollouts):
    """The examples that one step of the loop trains on, and the metrics that it logs."""
    trained, logged = [], {}
    pending = PendingBatch(lambda: Batch(rollouts=rollouts))
    fleet = SimpleNamespace(submit=lambda *_, pool: pending, log=logged.update)
    trainer = SimpleNamespace(update=lambda e: trained.extend(e) or {}, publish=lambda: None)
    task = SimpleNamespace(
        draw=lambda _, count: [Problem([], "")] * count, reward=lambda _, reply: float(reply)
    )
    list(grpo(fleet, trainer, task, Train(steps=1, prompts=2, samples=3)))
    return trained, logged


def rollout(text, error=None):
    return Rollout(prompt_ids=[1], text=text, error=error)


def test_failed_rollouts_are_neither_trained_on_nor_rewarded():
    failed = rollout("100", ErrorKind.NON_FINITE)
    trained, logged = run_step([rollout("1"), failed, rollout("0"), *[rollout("1")] * 3])
    assert [example.advantage for example in trained] == [1, -1, 0, 0, 0]
    assert logged == {"reward_mean": 0.8}


@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_no_step_trains_on_rollouts_older_than_the_bound(ahead):
    lags = []

    def submit(*_, pool):
        begun = Rollout(prompt_ids=[1], weight_versions=[len(lags)])
        submitted.append(begun)
        return PendingBatch(lambda: Batch(rollouts=[begun] * 2))

    def update(examples):
        lags.append(len(lags) - examples[0].rollout.weight_versions[0])
        return {}

    fleet, submitted = SimpleNamespace(submit=submit, log=lambda _: None), []
    trainer = SimpleNamespace(update=update, publish=lambda: None)
    list(grpo(fleet, trainer, Sums(0), Train(steps=5, prompts=1, samples=2), ahead=ahead))
    assert (lags, len(submitted)) == ([min(step, ahead) for step in range(5)], 5)


def test_a_step_with_no_usable_rollout_stops_the_loop():
    with pytest.raises(FleetError, match="every rollout failed, the first with timeout"):
        run_step([rollout("1", ErrorKind.TIMEOUT)] * 6)


@pytest.mark.parametrize(
    ("reply", "reward"),
    [("3 + 4 = 7.", 1), ("7", 1), ("17", 0), ("7.5", 0), ("-7", 0), ("7 or 8", 0), ("", 0)],
)
def test_a_sum_is_checked_against_the_last_number(reply, reward):
    assert Sums(0).reward(Problem([], "7"), reply) == reward
