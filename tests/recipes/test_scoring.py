"""Rewards in our form, in verl's and in TRL's, each called as its author expects."""

import asyncio
import sys
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from fleet import ConfigError, Rollout
from fleet.config import Task
from fleet.recipes.data.problems import Problem
from fleet.recipes.episodes import Episode
from fleet.recipes.functions import FunctionCall
from fleet.recipes.scoring import Progress, find_scorers, score

CHAT = [{"role": "user", "content": "Q"}]
MODULES = (f"mine{number}" for number in count())

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def scored(source, names, replies, *, prompt=CHAT, row=(), weights=()):
    """Each reply's episode, and the module."""
    Path(f"{(module := next(MODULES))}.py").write_text(source)
    specs = [name.replace("@", module) for name in names.split()]
    scorers = find_scorers(Task(reward=specs, reward_weights=[*weights]), "exact")
    episodes = []
    for text in replies:
        turn = Rollout(prompt_ids=[1], token_ids=[*text.encode()], text=text, finish_reason="stop")
        said = [{"role": "assistant", "content": text}]
        episodes.append(Episode([turn], CHAT + said, said, text))
    problem = Problem(prompt, "7", {"prompt": prompt, **dict(row)}, "here", 7)
    asyncio.run(score(scorers, problem, episodes, FunctionCall.run, Progress(3, 9)))
    return episodes, sys.modules.get(module)


def test_verls_function_gets_its_four_arguments_as_the_row_has_them():
    source = (
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None, **more):\n"
        "    global got; got = data_source, solution_str, ground_truth, extra_info, more\n"
        "    return {'score': -1, 'acc': True, 'pred': 'seven', 'steps': [1, 2], 'huge': 9**999}"
    )
    row = {"data_source": "gsm8k", "extra_info": {"index": 4}, "ability": "math"}
    (episode,), module = scored(source, "@.py", ["It is 7"], row=row)
    assert module.got == ("gsm8k", "It is 7", 7, {"index": 4, "num_turns": 2}, {})
    assert (episode.reward, episode.parts) == (-1, {"compute_score": -1, "compute_score/acc": 1})


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.parametrize(
    ("prompt", "first"), [("Q", "a"), (CHAT, [{"role": "assistant", "content": "a"}])]
)
def test_trls_function_gets_a_list_for_each_argument_and_column(prompt, first, prefix):
    source = (
        f"{prefix}def reward(prompts, completions, level, trainer_state, log_metric, **columns):\n"
        "    global got; got = prompts, completions[0], level, vars(trainer_state), columns\n"
        "    log_metric('rate', 0.5); columns.pop('log_extra')('size', [1, 'two'])\n"
        "    return [len(ids) for ids in columns['completion_ids']]"
    )
    episodes, module = scored(source, "@:reward", ["a", "bc"], prompt=prompt, row={"level": 2})
    state, rest = {"global_step": 3, "max_steps": 9}, {"completion_ids": [[97], [98, 99]]}
    assert module.got == ([prompt] * 2, first, [2, 2], state, rest | {"answer": [7, 7]})
    assert [episode.parts for episode in episodes] == [
        {"reward": 1, "reward/rate": 0.5, "reward/size": 1},
        {"reward": 2, "reward/rate": 0.5},
    ]


def test_trls_own_rewards_run_as_they_are():
    pytest.importorskip("trl")
    source = (
        "from trl.rewards import get_soft_overlong_punishment, think_format_reward\n"
        "short = get_soft_overlong_punishment(max_completion_len=20, soft_punish_cache=4)"
    )
    episodes, _ = scored(source, "@:think_format_reward @:short", ["<think>a</think>18", "18"])
    assert [episode.reward for episode in episodes] == [0.5, 0]


SEVERAL = """
def digits(completions, **_):
    return [float(c[0]["content"]) if c[0]["content"][0].isdigit() else None for c in completions]
def size(tokens, finish_reason):
    return tokens if finish_reason == "stop" else 0
def one_short(completions):
    return [1] * (len(completions) - 1)
def forgetful(completion):
    pass
"""


def test_rewards_are_weighted_and_none_does_not_apply():
    episodes, _ = scored(SEVERAL, "@:digits @:size exact", ["7", "abc"], weights=[2, -0.5, 10])
    assert [episode.reward for episode in episodes] == [23.5, -1.5]
    assert [e.parts for e in episodes] == [
        {"digits": 7, "size": 1, "exact": 1},
        {"size": 3, "exact": 0},
    ]


def test_nan_does_not_apply_either_and_a_reply_that_nothing_scores_has_not_failed():
    source = "import numpy\ndef some(prompts, **_): return numpy.array([1, numpy.nan])"
    episodes, _ = scored(source, "@:some", ["a", "b"])
    assert [(episode.reward, episode.is_unscored) for episode in episodes] == [(1, 0), (None, 1)]


def test_a_function_that_changes_one_rollouts_row_changes_no_others():
    source = "def pops(completions, tests): return [one.pop() for one in tests]"
    episodes, _ = scored(source, "@:pops", ["a", "b"], row={"tests": [1, 2]})
    assert [episode.reward for episode in episodes] == [2, 2]


def test_a_reply_that_breaks_a_batched_reward_fails_alone():
    episodes, _ = scored(SEVERAL, "@:digits @:size", ["1", "2x", "30"])
    assert [episode.reward for episode in episodes] == [2, None, 32]
    assert episodes[1].reward_failure.startswith("digits: ValueError")


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("one_short", "it returned 0 rewards for 1 replies"),
        ("forgetful", "it returned None, not a finite number"),
    ],
)
def test_a_function_that_gives_no_number_has_failed(name, failure):
    episodes, _ = scored(SEVERAL, f"@:{name}", ["a", "b"])
    assert all(e.reward is None and failure in e.reward_failure for e in episodes)


@pytest.mark.parametrize(
    ("names", "weights", "message"),
    [
        ("exact math", [1], "one finite number for each reward"),
        ("exact", [float("nan")], "one finite number for each reward"),
        ("exact exact", [], "the same function twice"),
        ("@.py", [], "no attribute 'compute_score'"),
    ],
)
def test_rewards_that_make_no_sense_are_refused(names, weights, message):
    with pytest.raises(ConfigError, match=message):
        scored("", names, [], weights=weights)


@pytest.mark.parametrize("first", ["completion", "solution_str", "completions"])
@pytest.mark.parametrize("named", [True, False])
def test_only_a_reward_that_names_the_fleet_is_given_it(first, named):
    source = f"def reward({first}, {'fleet, ' * named}**more):\n    global got; got = locals()"
    Path(f"{(module := next(MODULES))}.py").write_text(source)
    (scorer,) = find_scorers(Task(reward=f"{module}:reward"), None)
    episode = Episode([Rollout(prompt_ids=[1], text="a")])
    execute = partial(FunctionCall.run, fleet="the handle")
    asyncio.run(score([scorer], Problem("Q", "7", {}), [episode], execute, Progress(0, 1)))
    got = sys.modules[module].got
    assert (got.get("fleet"), "fleet" in got["more"]) == ("the handle" if named else None, False)
    assert scorer.columns == []
