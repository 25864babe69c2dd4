import asyncio
import math
from dataclasses import replace
from itertools import combinations, count
from statistics import fmean

import pytest

from fleet import ErrorKind, FleetError, Rollout
from fleet.config import Task, Train
from fleet.recipes.episodes import Episode, EpisodeRunner
from fleet.recipes.functions import FunctionCall
from fleet.recipes.job import print_progress
from fleet.recipes.loop import Evaluation, train
from fleet.recipes.metrics import pass_at
from fleet.recipes.task import load_task
from fleet.recipes.teacher import Teacher
from tests.support.live import eventually

IDS = count()


class Loop:
    """The real loop, over a fleet whose rollouts `script` writes. A reply is its own reward."""

    def __init__(self, script, teach=None, **task):
        self.script, self.version, self.trained, self.logged, self.tags = script, 0, [], {}, []
        self.log, self.rewards, self.asked = self.logged.update, [], []
        settings = Task(**{"reward": "tests.support.task:moody", **task})
        self.teach, teacher = teach, teach and Teacher(self, "teacher", vocabulary=9)
        task = load_task(settings, 0, needs_reward=not teach)
        self.runner = EpisodeRunner(self, task, FunctionCall.run, teacher=teacher)

    def score(self, sequences, pool, images):
        return [[self.teach(token) for token in sequence[1:]] for sequence in sequences]

    async def stream(self, prompts, sampling, pool, tag, labels):
        self.tags.append((tag, self.version))
        self.asked.append((prompts, sampling))
        for pair in reversed([*enumerate(self.script(self.version, len(prompts) * sampling.n))]):
            yield pair

    def log_rewards(self, rollouts, rewards):
        self.rewards += rewards

    def update(self, examples, step):
        self.trained.append(examples)
        return {}

    def publish(self):
        self.version += 1

    def run(self, steps=1, prompts=4, samples=8, keys=(), **resumed):
        settings = Train(steps=steps, prompts=prompts, samples=samples, **dict(keys))
        return list(train(self.runner, self, settings, **resumed))


def rollout(text, error=None, version=0, length=1, ended="stop"):
    fields = {"token_ids": [2] * length, "weight_versions": [version], "finish_reason": ended}
    return Rollout(id=str(next(IDS)), prompt_ids=[1], text=text, error=error, **fields)


def ones(version, count):
    return [rollout("1", version=version)] * count


def test_a_failed_rollout_is_neither_trained_on_nor_averaged():
    failed = rollout("100", ErrorKind.NON_FINITE)
    loop = Loop(lambda *_: [rollout("1"), failed, rollout("0"), *map(rollout, "111")])
    loop.run(steps=1, prompts=2, samples=3)
    assert [example.advantage for example in loop.trained[0]] == [1, -1, 0, 0, 0]
    assert (loop.logged["reward_mean"], loop.logged["reward_errors"]) == (0.8, 0)
    stored = [(reward.value, reward.advantage) for reward in loop.rewards]
    assert stored == [(1, 1), (None, None), (0, -1), (1, 0), (1, 0), (1, 0)]


def test_a_batchs_lengths_cuts_and_groups_without_signal_are_recorded():
    replies = [rollout("1", length=9, ended="length"), *map(rollout, "01111")]
    (loop := Loop(lambda *_: replies)).run(prompts=3, samples=2)
    expected = {"length_mean": 14 / 6, "length_max": 9, "cut_off_fraction": 1 / 6}
    assert loop.logged.items() >= (expected | {"no_signal_fraction": 2 / 3}).items()


def test_dapo_samples_until_enough_groups_have_signal_and_trains_on_those():
    rounds = iter(["1110", "0011", "0110", "never"])
    loop = Loop(lambda *_: [*map(rollout, next(rounds))])
    loop.run(prompts=2, samples=2, keys={"algorithm": "dapo"})
    assert [example.advantage for example in loop.trained[0]] == [1, -1, -1, 1]
    assert len({str(prompts) for prompts, _ in loop.asked}) == 3
    assert (loop.logged["reward_mean"], loop.logged["no_signal_fraction"]) == (7 / 12, 0.5)
    unused = [None] * 2
    assert [r.advantage for r in loop.rewards] == [*unused, 1, -1, *unused * 2, -1, 1, *unused]


def test_dapo_gives_up_on_a_task_without_signal():
    (loop := Loop(ones)).run(keys={"algorithm": "dapo"})
    assert (len(loop.asked), loop.trained, loop.version) == (10, [[]], 1)


@pytest.mark.parametrize(("algorithm", "longer_earns_less"), [("dapo", True), ("grpo", False)])
def test_the_overlong_penalty_reaches_the_advantage_alone(algorithm, longer_earns_less):
    loop = Loop(lambda *_: [rollout("1", length=8), rollout("1", length=9), rollout("0")])
    loop.run(prompts=1, samples=3, keys={"algorithm": algorithm, "max_tokens": 10})
    short, long, _ = (example.advantage for example in loop.trained[0])
    assert (long < short, loop.logged["reward_mean"]) == (longer_earns_less, 2 / 3)


def test_a_reply_that_the_context_cuts_off_has_the_whole_penalty():
    loop = Loop(lambda *_: [rollout("1", length=5), rollout("0")])
    loop.runner = replace(loop.runner, max_model_len=6)
    loop.run(prompts=1, samples=2, keys={"algorithm": "dapo"})
    assert [example.advantage for example in loop.trained[0]] == [0, 0]


def test_a_rollout_that_no_reward_applies_to_is_left_out_of_everything():
    loop = Loop(lambda *_: [*map(rollout, "10---1")], reward="tests.support.task:some", held_out=6)
    loop.run(prompts=2, samples=3)
    assert [example.advantage for example in loop.trained[0]] == [1, -1, 0]
    for prefix in "", "eval_":
        names = "reward_mean", "reward_errors", "unscored_fraction"
        assert [loop.logged[prefix + name] for name in names] == [2 / 3, 0, 0.5]


def test_a_parts_pass_at_k_counts_failures_and_survives_any_number():
    replies = [*map(rollout, ["1e308", "1e308", "x", "x", "-", "-"])]
    rewards = ["tests.support.task:some", "exact"]
    loop = Loop(
        lambda *_: replies, reward=rewards, reward_weights=[0, 1], held_out=3, eval_samples=2
    )
    loop.run(done=1)
    assert (loop.logged["eval_reward/some"], loop.logged["eval_pass@1/some"]) == (1e308, 5e307)


def test_an_evaluation_with_several_samples_reports_pass_at_k():
    loop = Loop(lambda *_: [*map(rollout, "100000")], held_out=2, eval_samples=3)
    loop.run(done=1, keys={"temperature": 0.7})
    passes = {name: value for name, value in loop.logged.items() if "pass" in name}
    assert passes == pytest.approx({"eval_pass@1": 1 / 6, "eval_pass@2": 1 / 3, "eval_pass@3": 0.5})
    assert loop.asked[0][1].temperature == 0.7


@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_mean_over_every_draw_of_k(k):
    rewards = [0, 1, 0.5, -2, 1]
    assert pass_at(k, rewards) == pytest.approx(fmean(map(max, combinations(rewards, k))))
    assert pass_at(2048, [1] + [0] * 4095) == pytest.approx(0.5)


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


@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_no_step_trains_on_rollouts_older_than_the_bound(ahead):
    def slow_publish():  # an instant trainer could outrun the generation
        eventually(lambda: len(loop.tags) >= min(5, loop.version + 1 + ahead), seconds=10)
        loop.version += 1

    loop = Loop(ones)
    loop.publish = slow_publish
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


DISTILL = {"algorithm": "distill"}


def sampled(*tokens, text="1"):
    return replace(rollout(text), token_ids=[*tokens], logprobs=[-2.0] * len(tokens))


def test_distillation_trains_on_the_teachers_logprobs_and_only_reports_the_reward():
    loop = Loop(lambda *_: [sampled(1, 5), sampled(3, text="0")], teach=lambda token: -token)
    loop.run(prompts=1, samples=2, keys=DISTILL)
    trained = [(example.advantage, example.token_advantages) for example in loop.trained[0]]
    assert trained == [(0, [1, -3]), (0, [-1])]
    assert (loop.logged["teacher_kl"], loop.logged["reward_mean"]) == (1, 0.5)
    assert [(reward.value, reward.advantage) for reward in loop.rewards] == [(1, -1), (0, -1)]


def test_distillation_needs_no_reward_and_evaluates_on_sampled_tokens(tmp_path, capsys):
    (file := tmp_path / "d.csv").write_text("prompt\na\nb")
    task = {"dataset": str(file), "reward": None, "held_out": 1}
    loop = Loop(lambda *_: [sampled(5)], teach=lambda token: -token, **task)
    first, *_ = loop.run(prompts=1, samples=1, keys=DISTILL)
    assert loop.logged["teacher_kl"] == loop.logged["eval_teacher_kl"] == 3
    assert not [name for name in loop.logged if "reward" in name or "unscored" in name]
    assert [sampling.temperature for _, sampling in loop.asked] == [1, 1, 1]
    print_progress(first, of=1)
    assert capsys.readouterr().out == "held out, after 0 steps  teacher kl 3.000  errors 0/1\n"


@pytest.mark.parametrize(
    ("token", "cause"),
    [(2, "not finite"), (3, "not finite"), (4, "replicas were lost"), (9, "token 9 is beyond")],
)
def test_what_the_teacher_cannot_score_is_counted_and_not_trained_on(token, cause):
    def teach(token):
        if token == 4:
            raise FleetError("3 replicas were lost")
        return {1: -1.0, 2: math.nan, 3: -math.inf}[token]

    loop = Loop(lambda *_: [sampled(1), sampled(1, token)], teach=teach)
    loop.run(prompts=2, samples=1, keys=DISTILL)
    assert [example.token_advantages for example in loop.trained[0]] == [[1]]
    assert (loop.logged["teacher_kl"], loop.logged["teacher_errors"]) == (-1, 1)
    assert cause in loop.rewards[1].error and loop.rewards[1].advantage is None
    with pytest.raises(FleetError, match=f"the first with its teacher: .*{cause}"):
        Loop(lambda *_: [sampled(token)], teach=teach).run(prompts=1, samples=1, keys=DISTILL)


def test_a_tools_result_has_no_advantage_whatever_the_teacher_makes_of_it():
    episode = Episode([sampled(1), replace(sampled(5), prompt_ids=[1, 1, 7])])
    loop = Loop(ones, teach={1: -1.0, 7: -math.inf, 5: -5.0}.get)
    asyncio.run(loop.runner.teacher.score([episode]))
    assert episode.token_advantages == [1, 0, -3]
