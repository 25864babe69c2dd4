import math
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
    assert verdict.details[1] == "The step since had no such error."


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


@pytest.mark.parametrize(
    ("tag", "words"), [("eval", "held-out rollouts"), ("x", "rollouts tagged x")]
)
def test_errors_under_another_tag_get_the_same_verdict(tmp_path, tag, words):
    run = ScriptedRun(tmp_path, steps=1).generate(failing=3, tag=tag).step()
    assert judge(read(run.folder))[:3] == (
        "bad",
        f"step 2: 3 of 144 {words} non-finite (2.1%), all on rollout-0, "
        "after the reload to version 1",
        2,
    )


def test_held_out_errors_are_told_beside_earlier_ones_in_training(run):
    (detail,) = [d for d in judge(read(run.step(2, tag="eval").folder)).details if "Under" in d]
    assert "step 6: 2 of 144 held-out rollouts non-finite (1.4%), all on rollout-0" in detail


def test_the_heat_map_counts_every_tag(tmp_path):
    (row,) = read(ScriptedRun(tmp_path).generate(2, tag="eval").step(failing=1).folder).rows
    assert row.failed.keys() == {"rollout-0"}
    assert (row.failed["rollout-0"].rollouts, row.failed["rollout-0"].errors) == (
        144,
        {"non_finite": 3},
    )


def test_failed_rewards_of_an_evaluation_are_told(tmp_path):
    (run := ScriptedRun(tmp_path)).writer.log({"eval_reward_errors": 3})
    expected = "step 1: 3 of 144 held-out rollouts failed in their reward (2.1%)"
    assert judge(read(run.step(tag="eval").folder))[:2] == ("warning", expected)


@pytest.mark.parametrize(
    ("name", "value", "level"),
    [("mismatch_kl", math.nan, "bad"), ("grad_norm", math.inf, "bad"), ("x", math.nan, "warning")],
)
def test_a_trainers_number_that_is_not_finite_is_named(tmp_path, name, value, level):
    (run := ScriptedRun(tmp_path, steps=2)).writer.log({name: value})
    assert judge(read(run.step().step().folder))[:3] == (
        level,
        f"step 3: the trainer's {name} is non-finite, on rollouts from rollout-0 and rollout-1, "
        "after the reload to version 2",
        3,
    )


def test_the_first_of_a_divergence_and_wrong_output_leads_and_the_other_follows(run, tmp_path):
    run.writer.log({"grad_norm": math.nan})
    verdict = judge(read(run.step().folder))
    assert (verdict.headline, "At step 6: the trainer's grad" in verdict.details[-1]) == (
        BEGAN,
        True,
    )
    (run := ScriptedRun(tmp_path / "other")).writer.log({"grad_norm": math.nan})
    verdict = judge(read(run.step().step(failing=1).folder))
    assert (verdict.step, "failed at step 2: 1 of 144" in verdict.details[0]) == (1, True)


def test_an_open_step_counts_once_however_often_it_is_read(tmp_path):
    seen = read((run := ScriptedRun(tmp_path, steps=1)).folder)
    for failed in (4, 8):
        run.generate(failing=4).generate(failing=1, tag="eval").writer.save()
        seen.update()
        assert judge(seen).headline.startswith(f"step 2: {failed} of {36 * failed} rollouts non-")
    run.step()
    seen.update()
    afresh = read(tmp_path)
    assert (seen.open_step, seen.replicas["rollout-0"].errors) == (None, 8)
    for name in ("rows", "failing", "totals", "tagged", "replicas"):
        assert getattr(seen, name) == getattr(afresh, name)


def test_a_planned_restart_is_no_fault(tmp_path):
    run = ScriptedRun(tmp_path, steps=1)
    run.event("replica_restarting", replica="rollout-0", reason="for an adapter", planned=True)
    assert judge(read(tmp_path)).level == "good"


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
