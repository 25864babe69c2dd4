"""What a step's record says of a trainer that calls only `log_rewards`."""

from math import inf, nan

import pytest

from fleet import ErrorKind, Reward
from fleet.runs.records import read_rewards, read_steps
from tests.support.runs import ScriptedRun


@pytest.fixture
def run(tmp_path):
    return ScriptedRun(tmp_path)


def metrics(run):
    return [step["metrics"] for step in read_steps(run.close().folder)]


def test_rewards_give_the_figures_of_their_tag(run):
    run.reward(run.group("A", "abc"), [1, 1, Reward(None, error="it broke")])
    run.reward(run.group("B", "ab"), [0, 4])
    run.reward(run.group("C", "a", tag="eval"), [7]).reward(run.group("D", "a", tag="judge"), [9])
    trained = {"reward_mean": 1.5, "reward_errors": 1, "no_signal_fraction": 0.5}
    assert metrics(run) == [trained | {"eval_reward_mean": 7}]


def test_the_trainers_own_figure_and_a_rollouts_last_reward_count(run):
    rollouts = run.group("A", "ab")
    run.reward(rollouts, [0, 0]).reward(rollouts, [0, 1]).end(no_signal_fraction=0.25)
    assert metrics(run) == [{"reward_mean": 0.5, "no_signal_fraction": 0.25}]


def test_late_rewards_count_in_the_step_in_which_they_are_logged(run):
    rollouts = run.group("A", "a")
    assert metrics(run.end().reward(rollouts, [3])) == [{}, {"reward_mean": 3}]


def test_episodes_are_grouped_by_their_first_turns_and_a_teachers_advantage_is_signal(run):
    firsts, lasts = run.group("A", "ab"), run.group("Aa", "c") + run.group("Ab", "d")
    run.reward(lasts, [Reward(1, earlier_turns=[first.id]) for first in firsts])
    run.reward(run.group("B", "ab"), [Reward(0, advantage=0.1)] * 2)
    assert metrics(run)[0]["no_signal_fraction"] == 0.5


def test_a_reward_that_is_not_finite_has_failed_unless_its_rollout_had(run):
    rollouts = run.group("A", "abc") + run.group("B", "a", error=ErrorKind.TIMEOUT)
    assert metrics(run.reward(rollouts, [nan, -inf, None, nan])) == [{"reward_errors": 2}]
    reasons = [one["reward_error"] for one in read_rewards(run.folder, 1).values()]
    assert reasons == ["the reward was nan", "the reward was -inf", None, None]
