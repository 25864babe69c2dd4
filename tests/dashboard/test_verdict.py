import time

import pytest

from fleet import ErrorKind
from fleet.dashboard.run import Run
from fleet.dashboard.verdict import judge
from tests.support.runs import ScriptedRun

BEGAN = (
    "step 5: 16 of 144 rollouts non-finite (11.1%), all on rollout-0, after the reload to version 4"
)


def read(folder):
    (run := Run(folder)).update()
    return run


def test_it_names_where_errors_began_and_what_followed(run):
    verdict = judge(read(run.step().step(failing=80).step().folder))
    assert (verdict.level, verdict.headline, verdict.step) == ("bad", BEGAN, 5)
    assert "72 on rollout-0 and 8 on rollout-1" in verdict.details[0]
    assert verdict.details[1] == "The 1 step since had no such error."


def test_failed_rewards_are_errors_that_blame_no_replica(tmp_path):
    (run := ScriptedRun(tmp_path, steps=1)).writer.log({"reward_errors": 3})
    verdict = judge(read(run.step().folder))
    assert verdict.headline == "step 2: 3 of 144 rollouts failed in their reward (2.1%)"


def test_an_early_timeout_does_not_hide_wrong_output(tmp_path):
    run = ScriptedRun(tmp_path).step(failing=1, error=ErrorKind.TIMEOUT).step().step(16, "abc")
    verdict = judge(read(run.folder))
    assert (verdict.step, "step 1: 1 of 144 rollouts timed out" in verdict.details[0]) == (3, True)


def test_a_resumed_run_is_no_longer_halted_and_has_only_its_own_replicas(tmp_path):
    (run := ScriptedRun(tmp_path, steps=1)).event("halted", reason="the fleet has stopped")
    run.event("run_opened")
    run.event("replica_started", replica="rollout-0")
    run.event("published", version=2, replicas=["rollout-0"])
    seen = read(tmp_path)
    assert [(r.state, r.version) for r in seen.replicas.values()] == [
        ("serving", 2),
        ("removed", None),
    ]
    assert judge(seen).level == "warning"


def test_a_run_that_never_started_does_not_look_like_one_that_is_starting(tmp_path):
    assert judge(read(ScriptedRun(tmp_path).close().folder)).headline.startswith(
        "the run was closed"
    )


def test_bad_prompts_do_not_hide_the_fleets_own_errors(tmp_path):
    run = ScriptedRun(tmp_path).step(failing=2, error=ErrorKind.PROMPT_TOO_LONG)
    expected = "step 1: 2 of 144 rollouts refused as too long (1.4%)"
    assert judge(read(tmp_path))[:2] == ("warning", expected)
    assert judge(read(run.step(failing=1).folder)).step == 2


def test_a_fault_that_cost_no_rollout_is_still_told(tmp_path):
    run = ScriptedRun(tmp_path, steps=2)
    assert judge(read(tmp_path))[:2] == ("good", "no errors in 2 steps and 288 rollouts")
    run.event("replica_restarting", replica="rollout-1", reason="{it} died")
    assert judge(read(tmp_path))[:2] == ("warning", "step 3: rollout-1 was restarted: {it} died")
    run.event("halted", reason="the fleet has stopped")
    assert judge(read(tmp_path))[::3] == (
        "bad",
        ["No rollout had failed by the end of step 2.", "At step 3: the fleet has stopped"],
    )


def test_errors_under_another_tag_are_told_apart(tmp_path):
    verdict = judge(read(ScriptedRun(tmp_path).step(failing=3, tag="eval").folder))
    assert (verdict.level, verdict.details) == (
        "warning",
        ["Under the tag eval, 3 rollouts failed, the first in step 1."],
    )


@pytest.mark.parametrize("line", [b"garbage\n", b'{"step": "six"}\n', b'{"\xff": 1}\n'])
def test_a_damaged_line_is_named_and_the_rest_is_counted(run, line):
    with open(run.folder / "steps.jsonl", "ab") as steps:
        steps.write(line)
    seen = read(run.step().folder)
    assert (len(seen.rows), "steps.jsonl, line 6" in judge(seen).details[-1]) == (6, True)


def test_an_update_reads_only_what_was_appended(run):
    seen = read(run.folder)
    with open(run.folder / "steps.jsonl", "r+b") as steps:
        steps.seek(len(steps.readline()))
        steps.write(b"damage that only a second reading would find")
    run.step()
    seen.update()
    assert (len(seen.rows), seen.damage) == (6, [])
    assert read(run.folder).damage


def test_a_directory_that_was_replaced_is_read_afresh(run):
    seen = read(run.folder)
    run.folder.rename(run.folder.with_name("old"))
    ScriptedRun(run.folder, steps=7)
    epoch = seen.epoch
    seen.update()
    assert (len(seen.rows), seen.failing, seen.epoch != epoch) == (7, [], True)


def test_a_run_is_silent_once_its_heartbeat_stops(run, monkeypatch):
    later = time.time() + 100
    monkeypatch.setattr(time, "time", lambda: later)
    assert read(run.folder).state == "silent"
    (run.folder / "status.json").write_text(f'{{"time": {later}}}')
    assert read(run.folder).state == "running"
    assert read(run.close().folder).state == "finished"
