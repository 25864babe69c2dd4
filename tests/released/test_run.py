"""Today's code opens and resumes the run that release 0.1.0 wrote in finished/."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch
from fastapi.testclient import TestClient
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from fleet import Rollout
from fleet.config import DEFAULT_CONFIG, dump_config, load_config
from fleet.dashboard.app import make_app
from fleet.packed import Packed
from fleet.plan import make_plan
from fleet.recipes.algorithm import Example
from fleet.recipes.task import prepare_task
from fleet.recipes.trainer.checkpoints import Checkpointing
from fleet.recipes.trainer.worker import TrainerWorker
from fleet.runs.records import read_events, read_steps
from fleet.runs.writer import RunWriter
from tests.support.runs import optimizer_state

pytestmark = pytest.mark.usefixtures("project")

RUN, CHECKPOINT = Path("run"), Path("run/checkpoints/step-000003")
RESUME = """
    model=model run_dir=run task.dataset=problems.jsonl task.reward=reward:score task.held_out=2
    train.steps=4 train.prompts=2 train.samples=4 train.max_tokens=6 train.learning_rate=1e-3
    train.keep_checkpoints=1 resume=true
"""  # the run's own command, for one more step


def resumed_plan():
    return make_plan(load_config(DEFAULT_CONFIG, RESUME.split()))


def rows_of(step, tag=None):
    """In the order of the calls, and of each call's batch."""
    rows = pq.read_table(RUN / "rollouts", filters=[("step", "=", step)]).to_pylist()
    rows.sort(key=lambda row: (row["call"], row["prompt_index"], row["sample_index"]))
    return [row for row in rows if tag in (None, row["tag"])]


def rollout_of(row):
    kept = ("prompt_ids", "token_ids", "logprobs", "text", "weight_versions", "replica")
    return Rollout(**{name: row[name] for name in kept})


def test_the_reader_gives_every_record():
    for read, file, count in (read_steps, "steps.jsonl", 4), (read_events, "events.jsonl", 11):
        written = list(map(json.loads, (RUN / file).read_bytes().splitlines()))
        assert (read(RUN), len(written)) == (written, count)


def test_the_dashboard_shows_every_step_and_replica():
    run = TestClient(make_app(RUN)).get("/api/run?name=run").json()
    assert (run["state"], run["version"], run["rollouts"], run["errors"]) == ("finished", 3, 24, 0)
    served = {replica["name"]: replica["rollouts"] for replica in run["replicas"]}
    assert served == {"rollout-0": 12, "rollout-1": 12}
    for shown, written in zip(run["steps"], read_steps(RUN), strict=True):
        for name in ("step", "rollouts", "tokens", "metrics"):
            assert shown[name] == written[name]
        assert shown["tags"].keys() == written["tags"].keys()


@pytest.mark.parametrize(("step", "count"), [(1, 10), (2, 8), (3, 8), (4, 2)])
def test_the_dashboard_shows_every_rollout(step, count):
    page = TestClient(make_app(RUN)).get(f"/api/rollouts?name=run&step={step}").json()
    assert page["total"] == count
    for shown, row in zip(page["rollouts"], rows_of(step), strict=True):
        for name in ("tag", "text", "replica", "finish_reason"):
            assert shown[name] == row[name]
        assert (shown["tokens"], shown["versions"]) == (len(row["token_ids"]), [step - 1])
        assert " + 1?" in shown["prompt"]


def test_a_report_holds_the_steps_and_the_last_rollouts(command):
    command("report", RUN)
    page = Path("run-report.html").read_text(encoding="utf-8")
    data = json.loads(re.search('type="application/json">(.*?)</script>', page)[1])
    rewards = [step["metrics"].get("reward_mean") for step in data["run run"]["steps"]]
    assert rewards == [5.375, 5.125, 5.625, None]
    last = data["rollouts run 4 1"]["rollouts"]
    assert [shown["text"] for shown in last] == [row["text"] for row in rows_of(4)]


def test_its_saved_config_loads(command):
    assert "rollout (bf16)" in command("check", RUN / "config.yaml", "run_dir=another")


def test_a_resume_holds_out_and_draws_the_same_problems():
    plan = resumed_plan()
    task, _ = prepare_task(plan, plan.config.train)
    decode = AutoTokenizer.from_pretrained(CHECKPOINT).decode

    def asked(step, tag):
        firsts = (row for row in rows_of(step, tag) if row["sample_index"] == 0)
        return [re.search(r"\d \+ 1\?", decode(row["prompt_ids"]))[0] for row in firsts]

    assert [problem.prompt for problem in task.held_out] == asked(4, "eval")
    for step in (1, 2, 3):
        assert [problem.prompt for problem in task.source.draw(step, 2)] == asked(step, "train")


def test_a_resume_carries_on_the_records_and_keeps_their_fields():
    steps, events = read_steps(RUN), read_events(RUN)
    table = pq.read_table(RUN / "rollouts")
    writer = RunWriter(RUN, dump_config(resumed_plan().config), resume=True)
    assert (writer.step, writer.last_version, writer.next_call()) == (5, 3, 5)
    origin = {"call": 5, "prompt_index": 0, "sample_index": 0, "seed": 0}
    writer.add(Packed.of(rollout_of(rows_of(3)[0])), tag="train", **origin)
    writer.close()

    *old, new = read_steps(RUN)
    assert (old, read_events(RUN)[: len(events)]) == (steps, events)
    assert (new["step"], new["weight_version"]) == (5, 3)
    assert new.keys() >= steps[0].keys()
    together = pq.read_table(RUN / "rollouts").select(table.column_names).to_pylist()
    assert together[:-1] == table.to_pylist()
    added = pq.read_table(RUN / "rollouts/step-000005.parquet")
    assert set(added.schema) >= set(table.schema)


def test_the_trainer_takes_up_the_checkpoint_and_trains_on(monkeypatch):
    monkeypatch.setattr("ray.get_gpu_ids", list)  # which would start Ray
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    weights, old = (
        load_file(CHECKPOINT / "model.safetensors"),
        torch.load(CHECKPOINT / "trainer.pt"),
    )
    published = []

    def publish(model, adapter_only):
        assert not adapter_only
        published.append({name: model.state_dict()[name].clone() for name in weights})

    status = SimpleNamespace(version=3, step=5)
    fleet = SimpleNamespace(run_dir=RUN, status=lambda: status, publish=publish)
    plan = resumed_plan()
    worker = TrainerWorker(plan, 0)
    worker.load()
    worker.attach(fleet)
    trainer = Checkpointing(worker, fleet, plan.config.train)

    trainer.resume()
    assert (trainer.steps, trainer.evaluated()) == (3, True)
    torch.testing.assert_close(published, [weights], rtol=0, atol=0)
    worker.save(Path("restored"), trainer.steps)
    state = optimizer_state(Path("restored"))
    torch.testing.assert_close([*state["masters"].values()], old["masters"], rtol=0, atol=0)
    for kind in "exp_avg", "exp_avg_sq":
        moments = [old["moments"][index][kind] for index in range(len(old["masters"]))]
        torch.testing.assert_close([*state[kind].values()], moments, rtol=0, atol=0)

    examples = [Example(rollout_of(row), row["sample_index"] - 1.5) for row in rows_of(3)]
    assert trainer.update(examples, 4)["grad_norm"] > 0
    trainer.publish()
    (saved,) = (RUN / "checkpoints").iterdir()
    after = optimizer_state(saved)
    assert (saved.name, after["steps"], after["updates"]) == ("step-000005", 4, 4)
    assert not any(map(torch.equal, after["masters"].values(), old["masters"]))


def test_transformers_loads_the_checkpoint():
    _, problems = AutoModelForCausalLM.from_pretrained(CHECKPOINT, output_loading_info=True)
    assert not any(problems.values())
