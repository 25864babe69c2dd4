"""The commands, config keys and shipped files that the docs of release 0.1.0 showed."""

import runpy
import shlex
import subprocess
import sys
import tomllib
from functools import reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path

import pyarrow.json
import pyarrow.parquet
import pytest
import typer
import yaml

from fleet.bench.measure import Result
from fleet.bench.suite import BENCHMARKS
from fleet.cli.app import app
from fleet.config import dump_config, load_config

ROOT = Path(__file__).parents[2]
LOCAL = ROOT / "configs/local.yaml"

COMMANDS = [
    "run",
    "run task.dataset=problems.jsonl train.steps=5",
    "run configs/local.yaml run_dir=runs/my-run resume=true",
    "check configs/local.yaml pools.rollout.replicas=4 engine.max_model_len=1024",
    "serve configs/local.yaml serve.weights_root=runs/broadcast --port 8000 --host localhost",
    "drill configs/nvfp4_etp4_cpu.yaml",
    "status runs/my-run",
    "scale runs/my-run 4 --pool rollout",
    "dashboard runs --host localhost --port 8300",
    "dashboard runs/my-run --sink tensorboard",
    "report runs/my-run",
    "bench",
    "bench simulated smollm2 --json results.json",
]
EVERY_KEY = """
model: model
run_dir: runs/my-run
resume: true
seed: 1
device: cpu
engine: {max_model_len: 1024, enable_return_routed_experts: true}
pools:
  rollout:
    profile: bf16
    replicas: 2
    tensor_parallel: 2
    span_nodes: true
    engine: {max_model_len: 4096}
    waive_deferral: true
    canary_slack: 2
guards: record
max_staleness: 1
weights:
  transport: directory
  deltas: false
  rolling: true
  bucket_mib: 8
  store_dir: store
  verify_first: true
recovery: {max_restarts: 1, min_replicas: 2, max_non_finite: 3}
timeouts: {placement: 11, start: 12, rollout: 13, reload: 15, heartbeat: 15, train: 16, reward: 17}
dashboard: {port: 8301, sinks: [tensorboard, wandb]}
serve: {weights_root: runs/broadcast, pool: rollout}
task:
  dataset: example/problems
  options: {name: main, split: train}
  prompt_column: question
  answer_column: solution
  system: Think first.
  chat: true
  reward: reward:score
  held_out: 64
  eval_every: 5
  tools: ["tools:add"]
  max_turns: 2
  workers: 2
train:
  steps: 7
  prompts: 2
  samples: 4
  max_tokens: 256
  temperature: 1.5
  learning_rate: 0.001
  importance_cap: 3
  layers: 1
  micro_batch: 2
  checkpoint_every: 2
  keep_checkpoints: 3
  pool: rollout
  workers: 2
  gpus_per_worker: 0
"""
OTHER_VALUES = """
    device=auto device=cuda guards=enforce pools.rollout.profile=nvfp4 pools.rollout.profile=kimi_k3
    weights.transport=auto weights.transport=object_store weights.transport=collective train=null
"""
FUNCTIONS = '''
def everything(completion, messages, prompt, answer, row, level):
    return 1.0

async def anything(**kwargs):
    return 1.0

def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b
'''


@pytest.mark.parametrize("line", COMMANDS)
def test_a_command_line_parses(line):
    name, *arguments = shlex.split(line)
    parsed = typer.main.get_command(app).commands[name].make_context(name, arguments)
    for flag, value in pairwise(arguments):
        if flag.startswith("--"):
            assert value in str(parsed.params)


def test_the_benchmarks_and_the_fields_of_their_results():
    names = "smollm2 granite link-smollm2 link-granite deltas learning sender simulated"
    assert set(BENCHMARKS) >= set(names.split())
    assert set(Result._fields) >= {"name", "value", "unit", "baseline", "target", "met", "profile"}


def test_a_bad_config_or_usage_exits_with_2(command):
    assert "no_such_key" in command("check", LOCAL, "no_such_key=1", status=2)
    command("no-such-command", status=2)


def test_every_config_key_keeps_its_value():
    def only_those_of(given, loaded):
        if not isinstance(given, dict):
            return loaded
        return {key: only_those_of(value, loaded[key]) for key, value in given.items()}

    given = yaml.safe_load(EVERY_KEY)
    assert only_those_of(given, yaml.safe_load(dump_config(load_config(given)))) == given


@pytest.mark.parametrize("override", OTHER_VALUES.split())
def test_a_key_takes_its_other_values(override):
    key, value = override.split("=")
    saved = yaml.safe_load(dump_config(load_config(LOCAL, [override])))
    assert reduce(getitem, key.split("."), saved) == yaml.safe_load(value)


def test_values_refer_to_keys_and_to_the_environment(monkeypatch):
    monkeypatch.setenv("LENGTH", "1024")
    monkeypatch.setattr("fleet.errors.MASKS", {})  # or later messages would hide that number
    overrides = ["run_dir=runs/seed-${seed}", "engine.max_model_len=${oc.decode:${oc.env:LENGTH}}"]
    config = load_config(LOCAL, overrides)
    assert (config.run_dir, config.engine["max_model_len"]) == ("runs/seed-0", 1024)


@pytest.mark.parametrize(
    "task",
    [
        "dataset=sums",
        "dataset=problems.jsonl reward=exact held_out=1",
        "dataset=problems.jsonl reward=math held_out=levels.csv",
        "dataset=problems.parquet reward=reward.py:anything chat=false",
        "dataset=levels.csv reward=reward:everything tools=[reward:add]",
        "dataset=reasoning-gym:chain_sum",
    ],
)
def test_a_task_passes_the_check(task, project, command):
    if "reasoning-gym" in task:
        pytest.importorskip("reasoning_gym")
    Path("reward.py").write_text(FUNCTIONS)
    Path("levels.csv").write_text("prompt,answer,level\nWhat is 3 + 4?,7,easy\n")
    pyarrow.parquet.write_table(pyarrow.json.read_json("problems.jsonl"), "problems.parquet")
    command("check", LOCAL, "model=model", *(f"task.{setting}" for setting in task.split()))


@pytest.mark.parametrize(
    ("name", "profile"),
    [
        ("local", "bf16"),
        ("nvfp4_etp4", "nvfp4"),
        ("nvfp4_etp4_cpu", "nvfp4"),
        ("kimi_k3_tp8", "kimi_k3"),
        ("kimi_k3_tp8_cpu", "kimi_k3"),
    ],
)
def test_a_shipped_config_passes_the_check(name, profile, tiny_moe, command):
    tiny = [f"model={tiny_moe}", "engine.max_model_len=512"]
    model = [] if profile == "kimi_k3" else tiny  # K3's two names need no hub
    assert f"rollout ({profile})" in command("check", ROOT / f"configs/{name}.yaml", *model)


@pytest.mark.parametrize(
    ("job", "shown"),
    [
        ("grpo", ["KEY=VALUE"]),
        ("chaos", ["--clean", "--profile", "nvfp4"]),
        ("reload_ablation", ["config", "key=value", "--poison"]),
    ],
)
@pytest.mark.usefixtures("command")  # to undo what `fleet.main` sets
def test_a_job_takes_its_flags(job, shown, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "jobs")  # as Python does for a script
    monkeypatch.setattr(sys, "argv", [job, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / f"jobs/{job}.py"), run_name="__main__")
    usage = capsys.readouterr().out
    assert [word for word in shown if word not in usage] == []


def test_the_files_to_copy_are_there():
    files = "jobs/own_trainer.py jobs/trl_grpo.py deploy/alerts.yaml deploy/rayjob.yaml Dockerfile"
    assert [file for file in (*files.split(), "tests/gpu") if not (ROOT / file).exists()] == []


def test_the_package_has_its_name_extras_command_and_test_markers(pytestconfig):
    package = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert package["name"] == "rollout-fleet" and "fleet" in package["scripts"]
    assert package["optional-dependencies"].keys() >= {"cpu", "cu12", "cu13", "trl", "gym"}
    assert {line.split(":")[0] for line in pytestconfig.getini("markers")} >= {"engine", "gpu"}


@pytest.mark.parametrize(
    ("arguments", "runs"),
    [
        ("install EXTRA=cu13", "--extra cu13"),
        ("run ARGS=train.steps=5", "train.steps=5"),
        ("test ARGS=--last-failed", "--last-failed"),
        ("lint", "ruff"),
        ("contract", "pytest"),
    ],
)
def test_a_make_target_passes_on_its_variables(arguments, runs):
    dry_run = ["make", "--dry-run", *arguments.split()]
    assert runs in subprocess.check_output(dry_run, cwd=ROOT, text=True, timeout=60)
