"""What a resumed run may change. tests/released/killed is a run of release 0.1.0."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import pyarrow.parquet as pq
import pytest
import xxhash
import yaml

from fleet import ConfigError
from fleet.config import DEFAULT_CONFIG, dump_config, load_config
from fleet.dashboard.run import Run
from fleet.dashboard.verdict import judge
from fleet.plan import make_plan, resume
from fleet.runs.records import read_steps
from fleet.runs.writer import RunWriter
from tests.support.models import save, tiny_model
from tests.support.runs import GOOD

FIRST, SECOND = "a" * 40, "b" * 40
COMMAND = [
    "model=example/tiny",
    "task.dataset=problems.jsonl",
    "task.held_out=2",
    "engine.hf_token=${oc.env:HUB_TOKEN}",
    "run_dir=run",
    "resume=true",
]


@pytest.fixture(autouse=True)
def push(tiny_llama, tmp_path, monkeypatch):
    """Moves a repository's main branch, in the cache that stands for the hub."""

    def push(commit, repository="models--example--tiny"):
        shutil.copytree(
            tiny_llama, snapshot := tmp_path / "hub" / repository / "snapshots" / commit
        )
        (snapshot / "README.md").touch()
        (refs := tmp_path / "hub" / repository / "refs").mkdir(exist_ok=True)
        (refs / "main").write_text(commit)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("fleet.errors.MASKS", {})
    monkeypatch.setenv("HUB_TOKEN", "an-example-token")
    Path("problems.jsonl").write_text(json.dumps({"prompt": "a", "answer": "b"}))
    push(FIRST)
    return push


def start(*overrides):
    """As `launch` does, and for one step. Gives the plan."""
    plan = make_plan(load_config(DEFAULT_CONFIG, [*COMMAND, *overrides]))
    run, opened = (
        RunWriter(Path("run"), dump_config(plan.config), resume=True),
        resume.identity(plan.config),
    )
    run.event("run_opened", **plan.revisions, config=run.config_file, **opened)
    resume.forget_environment(plan.config, Path("run"))
    run.add(GOOD, tag="train", call=run.next_call())
    run.close()
    return plan


def everything_written():
    return b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


@pytest.mark.parametrize(
    "override",
    [
        "model=example/other",
        "seed=1",
        "guards=record",
        "max_staleness=1",
        "pools.rollout.profile=nvfp4",
        "pools.rollout.engine.kv_cache_dtype=fp8",
        "task.dataset=sums",
        "task.held_out=3",
        "task.max_prompt_tokens=9",
        "task.reward=math",
        "task.system=Think first.",
        "task.options={name: hard}",
        "train.prompts=5",
        "train.max_tokens=13",
        "train.temperature=0.5",
    ],
)
def test_what_would_change_the_meaning_is_refused_by_its_key(override):
    start()
    before = everything_written()
    with pytest.raises(ConfigError, match=f"^{re.escape(override.split('=')[0])}: the run began"):
        start(override)
    assert everything_written() == before


def test_a_run_keeps_to_the_adapter_in_its_checkpoint_or_to_none():
    start("lora.rank=8")  # as it was when this key only made room
    (checkpoint := Path("run/checkpoints/step-000001")).mkdir(parents=True)
    start("lora.rank=4")  # the checkpoint is not the built-in trainer's
    (checkpoint / "optimizer").mkdir()
    with pytest.raises(ConfigError, match=r"^lora: the run trains the model's own weights"):
        start("lora.rank=8")
    start()

    (checkpoint / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 32}')
    start("lora.rank=8")
    for change in "lora=null", "lora.rank=16", "lora={rank: 8, alpha: 16}":
        with pytest.raises(ConfigError, match=r"^lora: the run began with rank 8 and alpha 32\."):
            start(change)
    (checkpoint / "adapter_config.json").write_text("[")
    with pytest.raises(ConfigError, match=r"^run_dir: cannot read .*adapter_config\.json"):
        start("lora.rank=8")


def test_the_rest_may_change_and_each_starts_config_is_kept(monkeypatch):
    start("train.steps=1")
    start("train.steps=2", "train.learning_rate=1e-7", "pools.rollout.replicas=3", "lora.rank=8")
    monkeypatch.setenv("HUB_TOKEN", "a-renewed-token")
    start("train.steps=3", "task.eval_every=2", "engine.max_model_len=64", "timeouts.start=5")
    kept = ["config.yaml", "starts/config-0002.yaml", "starts/config-0003.yaml"]
    assert [yaml.safe_load(Path("run", f).read_text())["train"]["steps"] for f in kept] == [1, 2, 3]


def test_a_run_may_take_up_colocation_and_leave_it():
    start("device=cuda")
    assert start("device=cuda", "colocate=true").takes_turns
    assert not start("device=cuda").takes_turns


def test_a_run_that_recorded_nothing_is_held_to_nothing(push):
    (stillborn := RunWriter(Path("run"), "model: other")).event("run_opened", revision=SECOND)
    stillborn.close()
    start()
    assert start().model.revision == FIRST


def test_the_model_stays_at_its_first_revision(push):
    start()
    push(SECOND)
    assert [start().model.revision for _ in range(2)] == [FIRST] * 2
    shutil.rmtree("run")
    assert start().model.revision == SECOND


def test_a_frozen_pool_may_join_and_then_keeps_its_model(push, tmp_path):
    start()
    push(FIRST, "models--example--judge")
    start("pools.judge.model=example/judge")
    push(SECOND, "models--example--judge")
    assert start("pools.judge.model=example/judge").pools[1].model.revision == FIRST
    with pytest.raises(ConfigError, match="the run began with 'example/judge'"):
        start("pools.judge.model=example/tiny")
    start(local := f"pools.other.model={save(tiny_model(seed=1), tmp_path / 'other')}")
    save(tiny_model(seed=2), tmp_path / "other")
    with pytest.raises(ConfigError, match="does not hold what the run began with"):
        start(local)


def test_a_hub_dataset_stays_too_whose_token_may_change(push, monkeypatch):
    dataset = ["task.dataset=example/set", "task.options=${oc.decode:${oc.env:OPTIONS}}"]
    push(FIRST, "datasets--example--set")
    monkeypatch.setenv("OPTIONS", "{token: first-s3cr3t}")
    start(*dataset)
    push(SECOND, "datasets--example--set")
    monkeypatch.setenv("OPTIONS", "{token: second-s3cr3t}")
    for _ in range(2):
        assert start(*dataset).config.task.options == {"token": "second-s3cr3t", "revision": FIRST}
    assert b"s3cr3t" not in everything_written()


def test_a_dataset_is_known_by_its_content():
    start()
    Path("problems.jsonl").rename("moved.jsonl")
    start("task.dataset=moved.jsonl")
    Path("problems.jsonl").write_text(json.dumps({"prompt": "a", "answer": "c"}))
    with pytest.raises(ConfigError, match=r"task\.dataset: problems\.jsonl does not hold what"):
        start()


@pytest.mark.parametrize("key", ["task.dataset", "task.held_out"])
@pytest.mark.parametrize(
    "changes", [{"c": ""}, {"b": "3"}, {"a": "12", "b": ""}], ids=["added", "edited", "moved"]
)
def test_so_are_several_files_by_list_or_pattern(key, changes):
    def write(files):
        for name, text in files.items():
            Path(f"part-{name}.jsonl").write_text(text)

    write({"a": "1", "b": "2"})
    start(f"{key}=[part-a.jsonl,part-b.jsonl]")
    start(f"{key}=part-*.jsonl")
    write(changes)
    with pytest.raises(ConfigError, match=rf"{key}: part-\*\.jsonl does not hold what"):
        start(f"{key}=part-*.jsonl")


@pytest.mark.parametrize("name", ["set", "set/a [1].jsonl"])
def test_one_file_or_folder_has_the_digest_that_earlier_runs_recorded(name):
    Path("set").mkdir()
    Path("set/a [1].jsonl").write_text("rows")
    config = load_config({"model": "m", "pools": {"r": {}}, "task": {"dataset": name}})
    assert resume.identity(config)["contents"] == {
        "task.dataset": xxhash.xxh3_128_hexdigest(b"rows")
    }


def test_a_model_folder_with_other_weights_is_refused():
    save(tiny_model(), "local")
    start("model=local")
    start("model=local")
    save(tiny_model(seed=1), "local")
    with pytest.raises(ConfigError, match="model: local does not hold what"):
        start("model=local")


@pytest.mark.parametrize(
    ("key", "first", "second"), [("seed", "1", "2"), ("model", "example/tiny", "example/other")]
)
def test_a_value_from_the_environment_is_held_without_being_saved(key, first, second, monkeypatch):
    monkeypatch.setenv("VALUE", first)
    start(key + "=${oc.env:VALUE}")
    start(key + "=${oc.env:VALUE}")
    assert f"{key}: {first}".encode() not in everything_written()
    start(f"{key}={first}")
    monkeypatch.setenv("VALUE", second)
    with pytest.raises(ConfigError, match=f"{key}: the run began with another value"):
        start(key + "=${oc.env:VALUE}")


def test_a_task_is_held_from_the_first_start_that_had_one():
    start("train=null")
    start()
    start("train=null", "task.reward=math")
    with pytest.raises(ConfigError, match=r"task\.reward"):
        start("task.reward=math")


def test_a_damaged_config_is_named():
    start()
    Path("run/config.yaml").write_text("")
    with pytest.raises(ConfigError, match=r"config\.yaml is damaged"):
        start()


def test_a_run_of_the_first_release_opens_and_resumes_with_its_own_command(push):
    shutil.copytree(Path(__file__).parents[1] / "released/killed", "run")
    (seen := Run(Path("run"))).update()
    assert judge(seen).headline.startswith("step 2: 1 of 4 rollouts non-finite")
    push(SECOND)
    with pytest.raises(ConfigError, match="seed: the run began with 0, not 1"):
        start("seed=1")
    with pytest.raises(ConfigError, match="max_prompt_tokens: the run began with None"):
        start("task.max_prompt_tokens=9")
    for _ in range(2):
        plan = start()
        train = plan.config.train
        assert (train.steps, train.prompts, train.max_tokens) == (20, 4, 12)
        assert (train.learning_rate, plan.model.revision) == (1e-5, FIRST)
        assert plan.config.task.split == "position"
    assert start("train.learning_rate=1e-6").config.train.learning_rate == 1e-6
    assert [(s["step"], s["calls"]) for s in read_steps(Path("run"))] == [
        (n, n) for n in range(1, 6)
    ]
    assert pq.read_table("run/rollouts")["step"].to_pylist() == [1] * 4 + [2] * 4 + [3, 4, 5]
    assert b"an-example-token" not in everything_written()
    Path("problems.jsonl").write_text("{}")
    with pytest.raises(ConfigError, match=r"task\.dataset"):
        start()
