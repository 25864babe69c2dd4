from pathlib import Path

import pytest

from fleet import ConfigError
from fleet.recipes.scoring import BuiltInScorer

VERL = {
    "data_source": "gsm8k",
    "prompt": [{"role": "user", "content": "3 + 4?"}],
    "reward_model": {"style": "rule", "ground_truth": " 7"},
    "extra_info": {"question": "Sum?", "index": 0},
}
REWARDS = """
def ours(completion, answer): ...
def ours_by_level(completion, level): ...
def compute_score(data_source, solution_str, ground_truth, extra_info): ...
def trl(completions, answer, **columns): ...
def trl_by_level(completions, level): ...
"""


@pytest.fixture(autouse=True)
def _rewards(_in_an_empty_folder):
    Path("mine.py").write_text(REWARDS)


@pytest.mark.parametrize("reward", [None, "mine.py", "mine:trl"])
def test_a_verl_file_needs_no_settings(reward, write, load):
    (problem,) = load(write("d.parquet", [VERL]), reward=reward)
    assert problem == (VERL["prompt"], "7", VERL, "d.parquet, row 1", " 7", ())


def test_a_verl_reward_gets_verls_answer_and_every_row_must_have_one(write, load):
    (problem,) = load(write("d.jsonl", [VERL | {"answer": "So 7"}]), reward="mine.py")
    assert problem.ground_truth == " 7"
    with pytest.raises(ConfigError, match=r"e\.jsonl, line 1: no column 'answer'"):
        load(["d.jsonl", write("e.jsonl", [{"prompt": "a", "solution": 1}])], reward="mine.py")
    assert load(write("d.jsonl", [VERL | {"answer": None}]))[0].answer == "7"


def test_for_other_rewards_verls_answer_is_only_a_fallback(write, load):
    problems = load(write("d.jsonl", [VERL | {"answer": 8}, VERL]), reward="mine:trl")
    assert [(p.ground_truth, p.row.get("answer", "absent")) for p in problems] == [
        (8, 8),
        (" 7", "absent"),
    ]
    with pytest.raises(ConfigError, match="no column 'solution'"):
        load("d.jsonl", answer_column="solution")


def test_dots_reach_inside_a_column_unless_one_has_that_name(write, load):
    write("d.jsonl", [VERL, VERL | {"extra_info.question": "Literal?"}])
    problems = load("d.jsonl", prompt_column="extra_info.question")
    assert [problem.prompt for problem in problems] == ["Sum?", "Literal?"]
    with pytest.raises(ConfigError, match=r"line 1: .*Did you mean 'extra_info\.index'"):
        load("d.jsonl", answer_column="extra_info.indx")
    with pytest.raises(ConfigError, match=r"no column 'data_source\.k'"):
        load("d.jsonl", answer_column="data_source.k")


def test_a_column_that_some_rows_lack_is_none_only_for_a_reward_that_allows_it(write, load):
    write("d.jsonl", [{"prompt": "a"}, {"prompt": "b", "level": 1, "other": 2}])
    first, _ = load("d.jsonl", reward="mine:trl_by_level")
    assert first.row == {"prompt": "a", "level": None, "other": None}
    with pytest.raises(ConfigError, match="line 1: no column 'level'"):
        load("d.jsonl", reward=["mine:trl_by_level", "mine:ours_by_level"])
    write("d.jsonl", [{"prompt": "a", "level": 1}, {"prompt": "b", "level": 1, "other": 2}])
    assert "other" not in load("d.jsonl", reward="mine:ours_by_level")[0].row


@pytest.mark.parametrize(
    ("reward", "column"),
    [("mine:trl_by_level", "level"), ("mine:trl", "answer"), ("mine.py", "answer")],
)
def test_a_column_that_no_row_has_is_refused(reward, column, write, load):
    with pytest.raises(ConfigError, match=f"line 1: no column '{column}'"):
        load(write("d.jsonl", [{"prompt": "a"}]), reward=reward)


def test_rows_that_keep_adding_columns_are_refused(write, load):
    write("d.jsonl", [{"prompt": "a", f"key {i}": 1} for i in range(1000)])
    with pytest.raises(ConfigError, match=r"line 1000: .* 1,000 columns"):
        load("d.jsonl", reward="mine:trl_by_level")


def test_an_answer_may_be_empty_if_every_reward_that_takes_it_allows_that(write, load):
    rows = [{"answer": " "}, {"answer": None}, {}]
    write("d.jsonl", [{"prompt": "a", "level": 1} | row for row in rows])
    problems = load("d.jsonl", reward=["mine:trl", "mine:ours_by_level"])
    assert [(p.answer, p.ground_truth) for p in problems] == [(None, " "), *[(None, None)] * 2]
    assert load(write("e.jsonl", [{"prompt": "a", "answer": None}]), reward="mine.py")
    with pytest.raises(ConfigError, match="line 1: 'answer' is empty"):
        load("d.jsonl", reward=["mine:trl", "mine:ours"])


def test_each_answer_is_checked_once_in_the_first_row_that_has_it(write, load, monkeypatch):
    places = []
    monkeypatch.setattr(BuiltInScorer, "check", lambda _, problem: places.append(problem.place))
    load(write("d.jsonl", [{"prompt": "a", "answer": answer} for answer in "zzyzxyw"]))
    assert places == [f"d.jsonl, line {line}" for line in (1, 3, 5, 7)]
