"""A job that is killed in the middle of a step."""

import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

from fleet import ConfigError, FleetError
from fleet.bench.virtual_time import VirtualLoop
from fleet.dashboard import page
from fleet.dashboard.app import make_app
from fleet.runs.records import read_steps
from fleet.runs.writer import RunWriter
from tests.support.live import eventually
from tests.support.runs import BAD, GOOD
from tests.support.scripted import Rig

JOB = """
import asyncio, os, sys
from pathlib import Path
from tests.support.runs import BAD
from tests.support.scripted import Rig
from fleet.bench.virtual_time import VirtualLoop

async def main():
    rig = Rig(Path(sys.argv[1]))
    await rig.coordinator.start()
    await rig.publish()
    await rig.generate([[1]] * 100, n=100)
    rig.run.add(BAD, tag="train", call=0, prompt_index=100, sample_index=0, seed=0)
    rig.run.log({"reward_mean": 0.5})
    print(flush=True)
    sys.stdin.readline()  # the loop itself stands still
    await rig.generate()
    os.kill(os.getpid(), 9)

VirtualLoop().run_until_complete(main())
"""


def stored(folder, column="seed"):
    return pq.read_table(folder / "rollouts", columns=[column])[column].to_pylist()


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("fleet.runs.parts.PART_BYTES", 250)
    monkeypatch.setattr("fleet.runs.writer.SAVE_SECONDS", 1000)


def add(run, seeds):
    for seed in seeds:
        rollout = GOOD if seed % 5 else BAD
        run.add(rollout, tag="train", call=0, prompt_index=seed, sample_index=0, seed=seed)


def test_what_was_returned_5_s_before_a_kill_is_stored_counted_and_resumed_from(tmp_path):
    command, pipe = [sys.executable, "-c", JOB, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as job:
        job.stdout.readline()
        time.sleep(5)
        job.communicate(b"\n", timeout=60)
    assert job.returncode == -9
    assert Counter(stored(tmp_path, "error")).keys() == {None, "non_finite"}
    assert len(stored(tmp_path)) in (10_001, 10_002)

    client = TestClient(make_app(tmp_path))
    (seen,) = client.get("/api/runs").json()["runs"]
    assert seen["verdict"]["headline"].startswith("step 2: 1 of 10,00")
    counter = f'fleet_rollout_errors_total{{kind="non_finite",run="{tmp_path.name}"}} 1.0'
    assert counter in client.get("/metrics").text
    assert f'"rollouts {tmp_path.name} 2 1":{{"step":2' in page.report(tmp_path)

    with pytest.raises(ConfigError, match="already holds a run"):
        Rig(tmp_path)
    resumed = Rig(tmp_path, "resume=true").run
    _, killed = read_steps(tmp_path)
    assert (killed["rollouts"], killed["non_finite"]) == (len(stored(tmp_path)), 1)
    assert (killed["weight_version"], killed["published"], killed["killed"]) == (1, False, True)
    assert killed["metrics"] == {"reward_mean": 0.5}
    assert (resumed.step, resumed.next_call()) == (3, 2)  # past the call of the last instant
    resumed.close()


@pytest.mark.parametrize("whole_bytes", [1 << 30, 600], ids=["gathered", "left in parts"])
def test_a_kill_at_any_moment_leaves_each_saved_rollout_once(
    tmp_path, small_parts, monkeypatch, whole_bytes
):
    """A copy of the directory, taken before each change of a name, is what a kill would leave."""
    monkeypatch.setattr("fleet.runs.parts.WHOLE_BYTES", whole_bytes)
    run, saved, kills = RunWriter(folder := tmp_path / "run", "model: m"), 0, []

    def copying_first(change):
        def copy_and_change(*arguments):
            kills.append((shutil.copytree(folder, tmp_path / str(len(kills))), saved))
            return change(*arguments)

        return copy_and_change

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", copying_first(os.rename))
        patch.setattr(shutil, "rmtree", copying_first(shutil.rmtree))
        for saved in range(0, 14, 2):
            add(run, [saved, saved + 1])
            run.save()
        saved = 14
        add(run, [14])
        run.end_step({}, published=True)
    run.close()
    step = folder / "rollouts" / "step-000001.parquet"
    assert (os.listdir(step.parent), step.is_file()) == ([step.name], whole_bytes > 600)
    assert pq.read_table(step)["seed"].to_pylist() == list(range(15))

    assert len(kills) > 15
    for copy, least in kills[1:]:
        # Between the two renames of a swap, a reader has to wait for the resume.
        if not {".replaced", ".whole"} <= {*os.listdir(copy / "rollouts")}:
            assert sorted(seeds := stored(copy)) == list(range(max(least, len(seeds))))
        RunWriter(copy, "model: m", resume=True).close()
        (record,) = read_steps(copy)
        seeds = pq.read_table(copy / "rollouts" / step.name)["seed"].to_pylist()
        assert seeds == stored(copy) == list(range(record["rollouts"])) and len(seeds) >= least
        assert record["non_finite"] == sum(seed % 5 == 0 for seed in seeds)


def test_the_dashboard_pages_through_an_open_steps_parts_failed_ones_first(tmp_path, small_parts):
    run, client = RunWriter(tmp_path, "model: m"), TestClient(make_app(tmp_path))
    for first in range(0, 60, 4):
        add(run, range(first, first + 4))
        run.save()
    query = f"/api/rollouts?name={tmp_path.name}&step=1&page="
    pages = [client.get(f"{query}{number}").json() for number in (1, 2, 3)]
    assert (pages[0]["total"], pages[0]["failed"], pages[0]["pages"]) == (60, 12, 3)
    shown = [rollout["prompt_index"] for page in pages for rollout in page["rollouts"]]
    assert shown == sorted(range(60), key=lambda seed: seed % 5 > 0)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", [("asyncio", {"loop_factory": VirtualLoop})])
async def test_rollouts_wait_for_a_disk_that_has_fallen_behind(tmp_path, small_parts, monkeypatch):
    await (rig := Rig(tmp_path)).coordinator.start()
    monkeypatch.setattr("fleet.runs.writer.BEHIND_SECONDS", 0)
    await rig.generate(n=3)
    assert len(stored(tmp_path)) == 3
    await rig.close()


def test_near_the_end_of_the_disk_only_sound_rollouts_are_left_out(tmp_path, monkeypatch, caplog):
    run, client = RunWriter(tmp_path, "model: m"), TestClient(make_app(tmp_path))
    for step, free in enumerate([2 << 30, 1 << 29, 1 << 30, 2 << 30]):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: (1 << 40, 0, free))
        run.save()
        add(run, range(5 * step, 5 * step + 5))
        run.end_step({}, published=True)
    run.close()
    assert stored(tmp_path) == [0, 1, 2, 3, 4, 5, 10, 15, 16, 17, 18, 19]
    counts = [(step["rollouts"], step.get("unstored", 0)) for step in read_steps(tmp_path)]
    assert counts == [(5, 0), (5, 4), (5, 4), (5, 0)]
    assert caplog.text.count(f"{tmp_path} is nearly full") == 1  # other tests' writers see it too
    incidents = client.get(f"/api/run?name={tmp_path.name}").json()["incidents"]
    assert [(one["step"], one["kind"]) for one in incidents] == [(2, "disk_low"), (4, "disk_freed")]


def test_a_save_that_fails_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr("fleet.runs.writer.SAVE_SECONDS", 0.05)
    run = RunWriter(tmp_path, "model: m")
    Path(tmp_path, "rollouts", ".partial").symlink_to("/dev/full")
    add(run, [1])
    eventually(lambda: run.stopped)
    with pytest.raises(FleetError, match=r"cannot record step 1 .*No space left"):
        add(run, [2])
