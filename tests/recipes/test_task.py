import gzip
import json
import sys
from functools import partial
from operator import attrgetter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fleet import ConfigError
from fleet.config import DEFAULT_CONFIG, Task, load_config
from fleet.plan import make_plan
from fleet.recipes.data.problems import opening
from fleet.recipes.job import _without_idle_pools
from fleet.recipes.task import load_task, prepare_task, problems_to_evaluate

CLEAN = [("What is 3 + 4?", "7"), ('Say\n"é", then', "007"), ("Half?", "0.5")]
JSONL = "\n".join(json.dumps({"prompt": p, "answer": a}, ensure_ascii=False) for p, a in CLEAN)
CSV = 'prompt,answer\nWhat is 3 + 4?,7\n"Say\n""é"", then",007\nHalf?,0.5\n'
ARRAY = json.dumps([{"prompt": p, "answer": a} for p, a in CLEAN], indent=1)
ROW = '{"prompt": "a", "answer": 1}\n'

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def load(name="d.jsonl", content=JSONL, **keys):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_task(Task(dataset=name, **keys), seed=0)


def prepare(config):
    return prepare_task(make_plan(config), config.train)


def pairs(problems):
    return [(problem.prompt, problem.answer) for problem in problems]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.jsonl", JSONL),
        ("d.JSONL", "\ufeff\r\n" + JSONL.replace("\n", "\r\n \r\n") + "\r\n\r\n"),
        ("d.jsonl", JSONL.replace('"7"', "7").replace('"0.5"', "0.50")),
        ("d.jsonl", JSONL.replace('"7"', "7.0")),
        ("d.csv", CSV),
        ("d.csv", CSV.replace(",7", ",7.0").replace("0.5", "5e-01")),
        ("d.jsonl", JSONL.replace("\n", "\n\ufeff")),
        ("d.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("d.csv", "\n" + CSV.replace("t,a", "t , a").replace(",7", ", 7 ,")),
        ("d.json", JSONL),
        ("d.json", ARRAY),
        ("d.json", "\ufeff \r\n" + ARRAY.replace("\n", "").replace('"7"', "7") + "\r\n"),
        ("d.tsv", CSV.replace(",", "\t").replace("\t then", ", then")),
        pytest.param("d.jsonl.gz", gzip.compress(JSONL.encode()), id="gz"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_problems(name, content):
    assert pairs(load(name, content).source.problems) == CLEAN


def test_parquet_and_a_dataset_with_splits_are_read_through_datasets(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("set").mkdir()
    for split, answer in ("train", 7.0), ("test", 0.1):
        pq.write_table(
            pa.table({"q": [split], "answer": pa.array([answer], "float32")}),
            f"set/{split}.parquet",
        )
    task = load_task(Task(dataset="set", prompt_column="q", held_out="test"), 0)
    assert pairs([*task.source.problems, *task.held_out]) == [("train", "7"), ("test", "0.1")]
    Path("set/test.parquet").rename("a [1].parquet")
    task = load_task(Task(dataset="a [1].parquet", prompt_column="q"), 0)
    assert pairs(task.source.problems) == [("test", "0.1")]
    pq.write_table(pa.table({"q": ["train"], "answer": [7.0]}), "set/test.parquet")
    with pytest.raises(ConfigError, match="test has every prompt of set"):
        load_task(Task(dataset="set", prompt_column="q", held_out="test"), 0)
    with pytest.raises(ConfigError, match=r"d\.parquet: cannot load it"):
        load("d.parquet", "not Parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", ROW + "\n{'prompt': 1}", "line 3: expected one JSON object per line"),
        ("d.jsonl", "[1]", "line 1: expected one JSON object"),
        ("d.jsonl", ROW + '{"promt": "a"}', "line 2: no column 'prompt'.*Did you mean 'promt'"),
        ("d.jsonl", '{"prompt": "a"}', "no column 'answer', which task.answer_column names"),
        ("d.jsonl", '{"prompt": " ", "answer": 1}', "'prompt' is empty"),
        ("d.jsonl", '{"prompt": "a", "answer": NaN}', "'answer' is empty"),
        ("d.jsonl", '{"prompt": [{"role": "user"}], "answer": 1}', "a role and a content"),
        ("d.jsonl", '{"prompt": "\\ud800", "answer": 1}', "surrogate"),
        ("d.jsonl", '{"prompt": "a", "answer": [1]}', "text or a number"),
        ("d.jsonl", "\n\n", "no rows"),
        ("d.jsonl", ROW.encode("utf-16"), "not UTF-8"),
        ("d.jsonl", ROW.encode("utf-16-le"), "not UTF-8"),
        ("d.csv", CSV + "One, two,3\n", "line 6: 3 values"),
        ("d.csv", CSV + '"open,3\nb,4\n', "line 6: a quoted value"),
        ("d.csv", CSV + "alone\n", "line 6: 'answer' is empty"),
        ("d.csv", "prompt;answer\na;1", "line 1: separate columns by commas, not ';'"),
        ("d.csv", "prompt\tanswer\na, b\t1", "line 1: separate columns by commas"),
        ("d.csv", "prompt,answer,answer\na,1,2", "two columns"),
        pytest.param("d.csv", ",".join(map(str, range(50_000))), "1,000 columns", id="wide"),
        ("d.tsv", CSV, "line 1: separate columns by tabs, not ','"),
        ("d.csv", CSV.encode("cp1252"), "line 4: not UTF-8"),
        ("d.jsonl", ARRAY, r"an array must be named \*\.json"),
        ("d.jsonl", "```json\n" + ROW, "line 1: expected .* not '```json'"),
        ("d.json", '{"prompt": {"0": "a"}, "answer": {"0": 1}}', 'orient="records"'),
        ("d.json", "[]", "no rows"),
        ("d.json", "[[1]]", r"row 1 \(line 1\): expected an array of objects"),
        ("d.json", '{\n"data": []}', "an array of rows, and not one object"),
        ("d.json", ARRAY.replace('"007"', '""'), r"row 2 \(line 6\): 'answer' is empty"),
        ("d.json", ARRAY.replace('"007"', "007"), "line 8: not JSON"),
        ("d.json", ARRAY.replace("},", "}"), "row 1 .*expected ',' or ']' after it"),
        ("d.json", ARRAY[:-1], "row 3 .*expected ',' or ']' after it"),
        ("d.json", f"{ARRAY}\n{ARRAY}", "line 15: more follows the end of the array"),
        ("d.json", ARRAY.replace("Half", "é").encode("cp1252"), "line 11: not UTF-8"),
        ("d.jsonl.gz", JSONL, "Not a gzipped file"),
        pytest.param("d.csv.gz", gzip.compress(CSV.encode())[:-9], "ended before", id="cut off"),
        pytest.param("d.jsonl", ROW[:-2] + f', "x": {"[" * 700}{"]" * 700}}}', "deeply", id="deep"),
        ("d.xlsx", "", "ends in one of"),
        ("d.tsv", 'prompt\tanswer\n"a\t1\nb\t2\n5"\t3', "line 2: .* takes in the next rows"),
        ("d.json", '{"prompt": {"1": "a"}}', "holds a whole column"),
        ("d.json", '{"prompt": ["a", "b"]}', "one object for each row"),
    ],
)
def test_a_bad_row_or_a_missing_column_is_named(name, content, message, request):
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(1000)  # some libraries raise it
    with pytest.raises(ConfigError, match=message):
        load(name, content)


@pytest.mark.parametrize(("name", "content"), [("d.jsonl", JSONL), ("d.json", ARRAY)])
def test_a_row_past_the_limit_is_refused(name, content, monkeypatch):
    monkeypatch.setattr("fleet.recipes.data.text.CHUNK_CHARS", 2)
    monkeypatch.setattr("fleet.recipes.data.text.MAX_ROW_CHARS", 10)
    with pytest.raises(ConfigError, match=r"line \d: .*the row has more than 10 characters"):
        load(name, content)


@pytest.mark.parametrize("size", range(1, 9))
def test_an_array_is_the_same_wherever_its_chunks_end(size, monkeypatch):
    monkeypatch.setattr("fleet.recipes.data.text.CHUNK_CHARS", size)
    problems = load("d.json", ARRAY).source.problems
    assert (pairs(problems), problems[-1].place) == (CLEAN, "d.json, row 3 (line 10)")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"chat": False, "system": "Be brief."}, "task.chat: a system message and tools need it"),
        ({"options": {"split": "test"}}, "task.options: are for a hub dataset"),
        ({"reward": "mine:score"}, "it takes 'level', which this task does not have"),
        ({"tools": ["mine:now", "mine:now"]}, "two are named now"),
        ({"held_out": 10**9}, "a number up to"),
        ({"held_out": ["d.jsonl"]}, "a number up to"),
        ({"max_prompt_tokens": 9}, "is for a dataset, not a generated task"),
        ({"dataset": "typo.jsonl"}, r"typo\.jsonl: no such file"),
        ({"dataset": "data/*"}, r"data/\*: no such file"),
        ({"dataset": []}, "task.dataset: the list is empty"),
        ({"dataset": "d.jsonl", "held_out": "test"}, "expected a number or a file"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(keys, message):
    Path("mine.py").write_text('def score(level): ...\ndef now():\n    """The time."""')
    with pytest.raises(ConfigError, match=message):
        load_task(Task(**keys), 0)


@pytest.mark.parametrize("held_out", [2, "d.jsonl"])
@pytest.mark.parametrize("limit", ["problems.MAX_PROMPT_CHARS", "held_out.MAX_HELD_OUT"])
def test_a_prompt_or_a_held_out_set_past_its_limit_is_refused(limit, held_out, monkeypatch):
    monkeypatch.setattr(f"fleet.recipes.data.{limit}", 1)
    with pytest.raises(ConfigError, match=r"more than 1 characters|limited to 1 problems"):
        load(held_out=held_out)


def test_held_out_rows_are_never_drawn_and_the_rest_are_once_an_epoch():
    task = load(content="".join(ROW.replace('"a"', f'"{i}"') for i in range(20)), held_out=5)
    drawn = [problem.prompt for step in range(1, 7) for problem in task.source.draw(step, 5)]
    rest = {str(i) for i in range(20)} - {problem.prompt for problem in task.held_out}
    assert (len(rest), set(drawn[:15]), set(drawn[15:])) == (15, rest, rest)
    assert drawn[:15] != drawn[15:]
    assert [problem.prompt for problem in task.source.draw(2, 5)] == drawn[5:10]
    with pytest.raises(ConfigError, match="must be from 0 to 2"):
        load(held_out=3)
    Path("e.csv").write_text(CSV)
    assert pairs(load(content=ROW, held_out="e.csv").held_out) == CLEAN


def rows_of(prompts):
    return "\n".join(json.dumps({"prompt": prompt, "answer": 1}) for prompt in prompts)


def prompts_of(problems):
    return {problem.prompt for problem in problems}


def test_a_prompt_that_a_file_repeats_is_on_one_side():
    content = rows_of([f"Q{i}" for i in range(20)] * 10)
    task = load(content=content, held_out=10)
    assert len(task.held_out) == len(prompts_of(task.held_out)) == 10
    assert not prompts_of(task.held_out) & prompts_of(task.source.problems)
    assert len(task.source.problems) == 100
    with pytest.raises(ConfigError, match="has 20 different prompts"):
        load(content=content, held_out=20)


def test_a_problems_side_follows_from_its_content():
    prompts = [f"Q{i}" for i in range(1000)]
    held = prompts_of(load(content=rows_of(prompts), held_out=100).held_out)
    assert prompts_of(load(content=rows_of(prompts[::-1]), held_out=100).held_out) == held
    for dropped in (prompts[0], min(held)):
        content = rows_of(prompt for prompt in prompts if prompt != dropped)
        assert prompts_of(load(content=content, held_out=100).held_out) >= held - {dropped}


def test_a_generated_task_that_held_out_by_position_keeps_its_repeats():
    task = load_task(Task(held_out=100, split="position"), 0)
    held = {problem.prompt for problem in task.held_out}
    assert len(held) < len(task.held_out) == 100
    assert held.isdisjoint(problem.prompt for problem in task.source.draw(1, 50))


def test_a_run_that_held_out_by_position_keeps_its_problems_and_stops_training_on_them():
    task = load(content=rows_of([f"Q{i}" for i in range(10)] * 2), held_out=3, split="position")
    assert [problem.prompt for problem in task.held_out] == ["Q1", "Q2", "Q3"]
    assert len(task.source.problems) == 14


def test_no_prompt_of_a_held_out_file_is_trained_on_in_any_form():
    asked = {"role": "user", "content": "Café au lait?"}
    forms = [" Cafe\u0301  au\r\nlait?\n", [asked], [asked, {"role": "assistant", "content": "Y"}]]
    forms.append([{"role": "system", "content": "Be brief."}, asked])
    Path("e.jsonl").write_text(rows_of([asked["content"]]))
    task = load(content=rows_of([*forms, "Tea?"]), held_out="e.jsonl", system="Be brief.")
    assert [problem.prompt for problem in task.source.problems] == ["Tea?"]
    with pytest.raises(ConfigError, match="none is left"):
        load(held_out="d.jsonl")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        pytest.param(
            {"dataset": "reasoning-gym:chain_sum", "options": {"max_terms": 2, "max_digits": 1}},
            marks=pytest.mark.engine,
        ),
    ],
)
def test_a_generator_never_draws_what_it_holds_out(keys):
    if keys:
        pytest.importorskip("reasoning_gym")
    task, reseeded = (load_task(Task(held_out=20, **keys), seed) for seed in (0, 1))
    held = prompts_of(task.held_out)
    assert len(held) == 20 and held == prompts_of(reseeded.held_out)
    drawn = [problem for step in range(1, 101) for problem in task.source.draw(step, 4)]
    assert len(drawn) == 400 and not held & prompts_of(drawn)
    with pytest.raises(ConfigError, match=r"has only about [12]00 different problems"):
        load_task(Task(held_out=200, **keys), 0)


def test_the_system_message_goes_before_prompts_that_have_none():
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "b"}]
    task = load(content=ROW + json.dumps({"prompt": own, "answer": 1}), system="ours")
    given = [opening(problem, task.settings) for problem in task.source.problems]
    assert [[m["content"] for m in messages] for messages in given] == [["ours", "a"], ["own", "b"]]
    assert opening(task.source.problems[0], Task(chat=False)) == "a"


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "exakt", "expected exact, math or module:function"),
        ("", "mine:score", "has no attribute 'score'"),
        ("def score(completion, /): ...", "mine:score", "called by keyword"),
        ("", "absent.py:score", "not a file"),
        ("import absent", "mine.py:score", "No module named 'absent'"),
        ("def score(reply, answer): ...", "mine:score", "line 1: no column 'reply'.*completion"),
    ],
)
def test_a_reward_that_could_not_be_called_is_refused(source, spec, message):
    Path("mine.py").write_text(source)
    with pytest.raises(ConfigError, match=message):
        load(reward=spec)


def test_a_file_that_another_module_hides_is_refused():
    Path("json.py").write_text("def loads(completion): ...")
    with pytest.raises(ConfigError, match="another module is named json"):
        load(reward="json.py:loads")


@pytest.mark.parametrize(("rest", "column"), [("answer=None", "answer"), ("**others", "soluton")])
def test_an_answer_that_the_reward_could_do_without_is_still_required(rest, column):
    Path("mine.py").write_text(f"def score(completion, {rest}): ...")
    with pytest.raises(ConfigError, match=f"no column '{column}'"):
        load(content='{"prompt": "a"}', reward="mine:score", answer_column=column)


def test_no_value_of_the_toy_task_reaches_another():
    toy, real = (
        load_config(DEFAULT_CONFIG, [f"task.dataset={name}"]) for name in ("sums", "d.jsonl")
    )
    values = attrgetter("steps", "prompts", "max_tokens", "learning_rate", "micro_batch")
    assert values(toy.train) == (20, 4, 12, 1e-5, 16)
    assert values(real.train) == (100, 32, 2048, 1e-6, None)
    assert "max_model_len" not in real.engine
    bare = load_config({"model": "m", "pools": {"r": {}}}, ["task.dataset=d.jsonl"]).train
    assert values(bare) == values(real.train)


@pytest.mark.parametrize("answer", ["{", "??", r"\frac{1}", "She sold 48, so 72 in all"])
def test_a_row_whose_answer_math_cannot_read_is_named(answer):
    content = ROW + json.dumps({"prompt": "b", "answer": answer})
    with pytest.raises(ConfigError, match=r"d\.jsonl, line 2: cannot read the answer"):
        load(content=content, reward="math")


def test_text_that_is_already_templated_is_refused_what_it_has_no_place_for(tiny_llama):
    Path("d.jsonl").write_text(ROW + ROW.replace('"a"', '"<user>a<assistant>"'))
    config = {"model": tiny_llama, "pools": {"r": {}}, "task": {"dataset": "d.jsonl"}}
    prepare(load_config(config))
    for setting in ("task.system=Be brief.", "task.tools=['tests.support.task:add']"):
        with pytest.raises(ConfigError, match=r"line 2: .* already has the chat template"):
            prepare(load_config(config, [setting, "engine.max_model_len=512"]))


def test_a_reward_is_given_what_it_names_and_needs_no_answer():
    Path("mine.py").write_text("async def score(tests, completion, strict=True): ...")
    reward = load(content='{"prompt": "a", "tests": []}', reward="mine:score").scorers[0].function
    assert reward.is_async
    assert reward.choose({"tests": 1, "completion": 2, "row": 3}) == {"tests": 1, "completion": 2}


def test_a_tool_without_a_description_is_refused():
    Path("mine.py").write_text("def add(a: int): ...")
    with pytest.raises(ConfigError, match=r"task\.tools: .*add.*docstring"):
        load(tools=["mine:add"])


@pytest.mark.engine
def test_a_reasoning_gym_task_works_by_name():
    pytest.importorskip("reasoning_gym")
    settings = Task(dataset="reasoning-gym:chain_sum", options={"max_terms": 2}, held_out=3)
    task = load_task(settings, 0)
    (problem,) = task.source.draw(1, 1)
    assert [problem] == task.source.draw(1, 1) and problem not in task.held_out
    for reply, earned in (f"So <answer>{problem.answer}</answer>", 1), ("no", 0):
        arguments = task.scorers[0].function.choose({"completion": reply, "row": problem.row})
        assert task.scorers[0].function.load()(**arguments) == earned
    with pytest.raises(ConfigError, match="Did you mean 'chain_sum'"):
        load_task(Task(dataset="reasoning-gym:chainsum"), 0)
    with pytest.raises(ConfigError, match="chain_sum refuses them"):
        load_task(Task(dataset=settings.dataset, options={"terms": 2}), 0)


def test_an_evaluation_takes_what_is_held_out_or_else_everything_up_to_a_limit(monkeypatch):
    assert len(problems_to_evaluate(load(held_out=1))) == 1
    assert pairs(problems_to_evaluate(load())) == CLEAN
    assert len(problems_to_evaluate(load_task(Task(), 0))) == 100
    monkeypatch.setattr("fleet.recipes.task.MAX_ROLLOUTS", 7)
    for held_out in 0, 2:
        with pytest.raises(ConfigError, match="an evaluation is limited to 7 rollouts"):
            problems_to_evaluate(load(held_out=held_out, eval_samples=4))


@pytest.mark.parametrize(
    ("keys", "kept"),
    [
        (["train.algorithm=distill", "train.teacher=teacher"], ["teacher"]),
        (["train.algorithm=distill", "train.teacher=teacher", "task.reward=exact"], []),
        (["task.reward=tests.support.task:judged"], ["teacher", "judge"]),
        ([], []),
    ],
)
def test_an_evaluation_starts_only_the_frozen_pools_that_it_needs(keys, kept):
    pools = {"r": {}, "teacher": {"model": "t"}, "judge": {"model": "j"}}
    config = _without_idle_pools(load_config({"model": "m", "pools": pools}, keys))
    assert [*config.pools] == ["r", *kept]
