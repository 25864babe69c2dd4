from dataclasses import replace
from types import SimpleNamespace

import pytest

from fleet import ErrorKind, FleetError, Rollout
from fleet.config import Task, Train
from fleet.recipes.algorithm import examples_of
from fleet.recipes.episodes import Episode, EpisodeRunner
from fleet.recipes.functions import FunctionCall
from fleet.recipes.loop import Evaluation, grpo
from fleet.recipes.task import load_task


class Loop:
    """The real loop, over a fleet whose rollouts `script` writes. A reply is its own reward."""

    def __init__(self, script, **task):
        self.script, self.version, self.trained, self.logged, self.tags = script, 0, [], {}, []
        self.log = self.logged.update
        reward = SimpleNamespace(
            module=__name__,
            choose=lambda offered: {"text": offered["completion"]},
            load=lambda: lambda text: float(text),
        )
        self.runner = EpisodeRunner(
            self, replace(load_task(Task(**task), 0), reward=reward), FunctionCall.run
        )

    async def stream(self, prompts, sampling, pool, tag):
        self.tags.append((tag, self.version))
        for pair in reversed([*enumerate(self.script(self.version, len(prompts) * sampling.n))]):
            yield pair

    def update(self, examples):
        self.trained.append(examples)
        return {}

    def publish(self):
        self.version += 1

    def run(self, steps=1, prompts=4, samples=8, **resumed):
        settings = Train(steps=steps, prompts=prompts, samples=samples)
        return list(grpo(self.runner, self, settings, **resumed))


def rollout(text, error=None, version=0):
    return Rollout(prompt_ids=[1], text=text, error=error, weight_versions=[version])


def ones(version, count):
    return [rollout("1", version=version)] * count


def test_a_failed_rollout_is_neither_trained_on_nor_averaged():
    failed = rollout("100", ErrorKind.NON_FINITE)
    loop = Loop(lambda *_: [rollout("1"), failed, rollout("0"), *[rollout("1")] * 3])
    loop.run(steps=1, prompts=2, samples=3)
    assert [example.advantage for example in loop.trained[0]] == [1, -1, 0, 0, 0]
    assert (loop.logged["reward_mean"], loop.logged["reward_errors"]) == (0.8, 0)


@pytest.mark.parametrize("crash", ["raises", "nan", "inf"])
@pytest.mark.parametrize(
    ("others", "counts_as"), [("1 0 0", "0"), ("1 1 1", "0"), ("-5 -9 3", "-9"), ("0 0 0", "0")]
)
def test_a_reward_that_fails_earns_no_more_than_a_wrong_answer(crash, others, counts_as):
    def run(last):
        replies = [*others.split(), last, *[last] * 4]  # in the second group, all fail
        loop = Loop(lambda *_: list(map(rollout, replies)))
        loop.run(prompts=2, samples=4)
        return [example.advantage for example in loop.trained[0]], loop.logged

    (crashed, logged), (answered, _) = run(crash), run(counts_as)
    assert crashed == answered
    total = sum(map(float, [*others.split(), counts_as]))
    assert (logged["reward_mean"], logged["reward_errors"]) == (total / 8, 5)


@pytest.mark.parametrize(("scored", "expected"), [("1", 0.25), ("-8", -8), ("raises", 0)])
def test_an_evaluation_divides_by_all_problems(scored, expected):
    replies = [rollout(scored), rollout("raises"), rollout("nan"), rollout("9", ErrorKind.TIMEOUT)]
    loop = Loop(lambda *_: replies, held_out=4)
    loop.run(done=1)
    assert loop.logged["eval_reward_mean"] == expected
    assert loop.logged["eval_reward_errors"] == 2 + (scored == "raises")


def test_rounding_earns_no_advantage_and_masks_reach_the_trainer():
    group = [Episode(rollout("1"), given={2}, reward=reward) for reward in (0.1 + 0.2, 0.3)]
    assert [(example.advantage, example.given) for example in examples_of(group)] == [(0, {2})] * 2


@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_no_step_trains_on_rollouts_older_than_the_bound(ahead):
    loop = Loop(ones)
    loop.run(steps=5, prompts=1, samples=2, ahead=ahead)
    lags = [step - e[0].rollout.weight_versions[0] for step, e in enumerate(loop.trained)]
    assert (max(lags), len(loop.tags)) == (ahead, 5)


@pytest.mark.parametrize(
    ("done", "evaluated", "expected"),
    [
        (0, False, [0, 2, 4, 5]),
        (2, False, [2, 4, 5]),
        (2, True, [4, 5]),
        (3, False, [4, 5]),
        (5, False, [5]),
        (5, True, []),
    ],
)
def test_each_evaluation_that_is_due_runs_once_across_a_resume(done, evaluated, expected):
    loop = Loop(ones, held_out=3, eval_every=2)
    loop.version = done
    progress = loop.run(steps=5, done=done, evaluated=evaluated)
    evaluations = [p for p in progress if isinstance(p, Evaluation)]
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
