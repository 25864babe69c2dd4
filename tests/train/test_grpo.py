from dataclasses import replace
from types import SimpleNamespace

import pytest

from fleet import ErrorKind, FleetError, Rollout
from fleet.config import Task, Train
from fleet.task.load import load_task
from fleet.train.episodes import Episode, Player
from fleet.train.grpo import Evaluation, grpo, ranked
from fleet.train.sandbox import Job


class Loop:
    """The real loop, over a fleet whose rollouts `script` writes. A reply is its own reward."""

    def __init__(self, script, **task):
        self.script, self.version, self.trained, self.logged, self.tags = script, 0, [], {}, []
        self.log = self.logged.update
        reward = SimpleNamespace(
            choose=lambda offered: {"text": offered["completion"]},
            load=lambda: lambda text: float(text),
        )
        self.player = Player(self, replace(load_task(Task(**task), 0), reward=reward), Job.run)

    async def stream(self, prompts, sampling, pool, tag):
        self.tags.append((tag, self.version))
        for pair in reversed([*enumerate(self.script(self.version, len(prompts) * sampling.n))]):
            yield pair

    def update(self, examples):
        self.trained.append(examples)
        return {}

    def publish(self):
        self.version += 1

    def run(self, done=0, ahead=0, **settings):
        return list(grpo(self.player, self, Train(**settings), done=done, ahead=ahead))


def rollout(text, error=None, version=0):
    return Rollout(prompt_ids=[1], text=text, error=error, weight_versions=[version])


def ones(version, count):
    return [rollout("1", version=version)] * count


@pytest.mark.parametrize(
    ("failed", "reward_errors"),
    [(rollout("100", ErrorKind.NON_FINITE), 0), (rollout("raises"), 1), (rollout("nan"), 1)],
)
def test_a_failed_rollout_or_reward_is_neither_trained_on_nor_averaged(failed, reward_errors):
    loop = Loop(lambda *_: [rollout("1"), failed, rollout("0"), *[rollout("1")] * 3])
    loop.run(steps=1, prompts=2, samples=3)
    assert [example.advantage for example in loop.trained[0]] == [1, -1, 0, 0, 0]
    assert loop.logged == {"reward_mean": 0.8, "reward_errors": reward_errors}


def test_rounding_earns_no_advantage_and_masks_reach_the_trainer():
    group = [Episode(rollout("1"), given={2}, reward=reward) for reward in (0.1 + 0.2, 0.3)]
    assert [(example.advantage, example.given) for example in ranked(group)] == [(0, {2})] * 2


@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_no_step_trains_on_rollouts_older_than_the_bound(ahead):
    loop = Loop(ones)
    loop.run(steps=5, prompts=1, samples=2, ahead=ahead)
    lags = [step - e[0].rollout.weight_versions[0] for step, e in enumerate(loop.trained)]
    assert (max(lags), len(loop.tags)) == (ahead, 5)


@pytest.mark.parametrize(("done", "expected"), [(0, [0, 2, 4, 5]), (3, [4, 5]), (5, [])])
def test_the_held_out_set_is_evaluated_at_both_ends_and_every_n_steps(done, expected):
    loop = Loop(ones, held_out=3, eval_every=2)
    loop.version = done
    evaluations = [p for p in loop.run(steps=5, done=done) if isinstance(p, Evaluation)]
    assert [(e.after, len(e.episodes)) for e in evaluations] == [(n, 3) for n in expected]
    assert [version for tag, version in loop.tags if tag == "eval"] == expected
    assert len(loop.trained) == 5 - done


@pytest.mark.parametrize(
    ("failed", "cause"),
    [(rollout("1", ErrorKind.TIMEOUT), "timeout"), (rollout("x"), "its reward: ValueError")],
)
def test_a_step_with_no_usable_rollout_stops_the_loop(failed, cause):
    with pytest.raises(FleetError, match=f"every rollout failed, the first with {cause}"):
        Loop(lambda _, count: [failed] * count).run()
