"""The dashboard that `fleet run` starts, in a browser, while the run's coordinator writes."""

import re
import shutil
import subprocess
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from playwright.sync_api import expect

from fleet.bench.dashboard import dashboard
from fleet.runs.records import read_events, read_rewards, read_steps
from tests.support.browser import (
    RELEASED,
    bars,
    ids,
    lines,
    needs_chromium,
    place_of,
    report_of,
    watched,
)
from tests.support.cluster import BIN
from tests.support.live import descendants, eventually, running

pytestmark = [pytest.mark.engine, needs_chromium]

SETTINGS = """
pools.rollout.replicas=2 task.workers=1 task.held_out=2 task.eval_every=2 timeouts.reward=800
task.reward=[rewards:letters,rewards:brevity] task.reward_weights=[1,2] train.steps=99
train.prompts=4 train.samples=8 train.max_tokens=6 train.stop=[a,b,c,d,e] run_dir=run
"""
REWARDS = '''
import os, time

def letters(completion, fleet):
    """It waits until the test lets its step go on, and fails five times in step 4."""
    while not os.path.exists(f"{HERE}/go-{(step := fleet.status().step)}"):
        time.sleep(0.5)
    if step == 4 and any(map(is_first_to_take, range(5))):
        raise ValueError("planted")
    return sum(map(str.isalpha, completion))

def brevity(completion):
    return 1 / (1 + len(completion))

def is_first_to_take(ticket):
    try:
        return os.mkdir(f"{HERE}/ticket-{ticket}") is None
    except FileExistsError:
        return False
'''
ENDED = 5


@pytest.fixture(scope="module")
def job(tiny_llama, tmp_path_factory):
    """Five steps have ended, and the sixth waits for its rewards."""
    folder = tmp_path_factory.mktemp("job")
    (folder / "rewards.py").write_text(f"HERE = {str(folder)!r}{REWARDS}")
    for step in range(1, ENDED + 1):
        (folder / f"go-{step}").touch()
    command, log = [BIN / "fleet", "run", f"model={tiny_llama}", *SETTINGS.split()], folder / "log"
    with (
        open(log, "w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as driver,
    ):
        try:
            eventually(lambda: f"{ENDED}/99" in log.read_text() or driver.poll(), seconds=500)
            assert driver.poll() is None, log.read_text()
            address = re.search(r"dashboard: (\S+)", log.read_text())[1]
            yield SimpleNamespace(folder=folder, run=folder / "run", address=address, log=log)
        finally:
            processes = descendants(driver.pid) if driver.poll() is None else []
            driver.kill()
    eventually(lambda: not running(processes))


@pytest.fixture
def show(job, browser):
    def show(place=""):
        page.goto(f"{job.address}/#{place}")
        return page

    with watched(browser) as page:
        yield show


def stored(job, step, tag="train"):
    """By id, in the order in which they were asked for, with their rewards."""
    rows = pq.read_table(job.run / f"rollouts/step-{step:06d}.parquet").to_pylist()
    rows.sort(key=lambda row: (row["call"], row["prompt_index"], row["sample_index"]))
    rewards = read_rewards(job.run, step)
    return {row["id"]: row | rewards[row["id"]] for row in rows if row["tag"] == tag}


def logged(job, name):
    steps = read_steps(job.run)
    return {step["step"]: step["metrics"][name] for step in steps if name in step["metrics"]}


def test_a_step_shows_each_group_side_by_side_with_what_its_rollouts_earned(job, show):
    page, rows = show("step=2"), stored(job, 2)
    expect(page.locator(".rollout")).to_have_count(32)
    assert sorted(ids(page)) == sorted(rows)
    for name, shown in zip(ids(page), page.locator(".rollout").all(), strict=True):
        row, words = rows[name], shown.locator(".earned").text_content()
        figures = {key: float(value) for key, value in re.findall(r"([a-z]+) ([-+]?\d\S*)", words)}
        expected = {"reward": row["reward"], "advantage": row["advantage"], **row["parts"]}
        assert figures == pytest.approx(expected, rel=0.01) and len(figures) == 4
        reason = row["finish_reason"].replace("length", "cut off")
        about = f"^{len(row['token_ids'])} tokens? · {reason} · version 1 · {row['replica']}"
        assert re.match(about, shown.locator(".about").text_content())
        assert shown.locator(".completion").text_content() == row["text"]
    first, second, *_ = page.locator(".group").first.locator(".rollout").all()
    assert first.bounding_box()["y"] == second.bounding_box()["y"]


def test_five_failed_rewards_come_first_with_their_reasons(show):
    page = show()
    expect(page.locator(".headline")).to_contain_text("step 4: 5 of 32 rollouts failed in their")
    page.get_by_text("Open step 4").click()
    expect(page.locator(".counts")).to_contain_text("5 of 32 rollouts failed (5 failed in their")
    reasons = page.locator(".rollout").evaluate_all(
        "all => all.map(one => one.querySelector('.reason')?.textContent.includes('planted'))"
    )
    assert reasons == [True] * 5 + [None] * 27
    assert bars(page, "errors") == {"reward_error": {4: 5}}


def test_rollouts_are_sorted_filtered_and_searched_across_steps(job, show):
    page, rows = show("step=2"), stored(job, 2)
    for by in "reward", "advantage", "length":
        page.get_by_label("Sort").select_option(f"-{by}")
        values = [rows[name].get(by, len(rows[name]["token_ids"])) for name in ids(page)]
        assert values == sorted(values, reverse=True) and len(set(values)) > 1
    page.get_by_label("Show").select_option("cut_off")
    page.get_by_label("Replica", exact=True).select_option("rollout-1")
    kept = {n for n, r in rows.items() if (r["finish_reason"], r["replica"][-1]) == ("length", "1")}
    assert set(ids(page)) == kept and 0 < len(kept) < 32
    page.reload()
    assert set(ids(page)) == kept

    page.get_by_text("Search all steps", exact=True).click()
    page.get_by_label("Text").fill("PLANTED")
    page.get_by_label("Text").press("Enter")
    assert set(ids(page)) == {name for name, row in stored(job, 4).items() if row["reward_error"]}
    name, row = max(
        rows.items(), key=lambda pair: len(pair[1]["text"]) * pair[1]["text"].isprintable()
    )
    page.get_by_label("Text").fill(row["text"])
    page.get_by_label("Text").press("Enter")
    assert name in ids(page) and len(ids(page)) < 8


def test_one_held_out_problem_is_followed_through_the_run(job, show):
    page = show("step=1&tag=eval")
    page.get_by_text("follow this prompt").last.click()
    prompt = place_of(page)["prompt"]
    rows = [row for step in (1, 3, 5) for row in stored(job, step, "eval").values()]
    followed = [row for row in rows if row["prompt_hash"] == prompt]
    assert ids(page)[:3] == [row["id"] for row in followed]
    assert len({tuple(row["prompt_ids"]) for row in followed}) == 1 and len(rows) == 6


def test_an_open_prompt_and_one_rollout_each_have_an_address(job, show):
    page = show("step=2")
    page.locator("summary").nth(1).click()
    page.wait_for_url("**open=*")
    page.reload()
    expect(page.locator("details pre").nth(1)).to_be_visible()
    expect(page.locator("details pre").first).to_be_hidden()
    page.get_by_role("link", name=(name := ids(page)[9]), exact=True).click()
    page.reload()
    expect(page.locator("details pre")).to_be_visible()
    assert ids(page) == [name]


def test_it_shows_where_the_time_goes(job, show):
    page, step = show("step=2&view=figures"), read_steps(job.run)[1]
    seconds, metrics, usage = step["seconds"], step["metrics"], step["usage"]
    expected = {stage: seconds[stage] for stage in ("stage", "drain", "load", "verify")}
    expected |= {"generating": seconds["generate"], "rewards": metrics["scoring_seconds"]}
    expected |= {"training": metrics["train_seconds"]}
    drawn = {name: heights.get(2, 0) for name, heights in bars(page, "time").items()}
    assert sum(drawn.values()) == pytest.approx(seconds["step"], rel=0.1)
    assert {name: drawn[name] for name in expected} == pytest.approx(expected)
    assert lines(page, "idle")[0][2] == 100 * usage["idle"]
    assert 1 - seconds["generate"] / seconds["step"] <= usage["idle"] + 1e-9 < 1
    expect(page.locator(".step .body")).to_contain_text(f"The slowest was {usage['slowest']}")


def test_it_shows_which_checks_ran_on_each_replica_and_the_canarys_margin(job, show):
    page = show("step=2&view=checks")
    checks = "digests.*kernel audit.*canary against its pool, canary against the trainer"
    rows = [re.compile(f"^2rollout-{n}✓ {checks}[0-9.e-]+ of 0") for n in (0, 1)]
    expect(page.locator(".step tbody tr")).to_have_text(rows)
    (event,) = (e for e in read_events(job.run) if (e["event"], e["step"]) == ("verified", 2))
    gap = max(replica["trainer_gap"] for replica in event["replicas"].values())
    share = 100 * gap / event["limits"]["rollout"]["trainer_gap"]
    assert 0 < lines(page, "canary")[0][2] == pytest.approx(share, rel=0.01)


def test_every_logged_metric_can_be_charted(job, show):
    page, names = show(), {name for step in read_steps(job.run) for name in step["metrics"]}
    assert lines(page, "metric") == [logged(job, "grad_norm")]
    assert set(page.locator(".metrics option").all_text_contents()) == names
    page.get_by_label("Metric", exact=True).select_option("reward/brevity")
    eventually(lambda: lines(page, "metric") == [logged(job, "reward/brevity")])


def test_the_verdict_and_the_log_warn_that_most_rollouts_are_cut_off(job, show):
    expect(show().locator(".verdict")).to_contain_text("of rollouts are cut off (since step 3)")
    assert job.log.read_text().count("of rollouts are cut off") == 1


def test_rewards_appear_in_an_open_step_and_the_charts_grow(job, show):
    page = show(f"step={ENDED + 1}")
    expect(page.locator(".rollout")).to_have_count(32)
    expect(page.locator(".step .head")).to_contain_text("not ended")
    expect(page.locator(".summary .badge")).to_have_text("running")
    expect(page.locator(".earned b")).to_have_count(0)
    (job.folder / f"go-{ENDED + 1}").touch()
    expect(page.locator(".earned b")).to_have_count(32)
    eventually(lambda: ENDED + 1 in lines(page, "reward")[0])
    assert lines(page, "reward") == [logged(job, f"{p}reward_mean") for p in ("", "eval_")]


def test_a_report_says_when_it_was_taken(job, browser, tmp_path):
    with watched(browser) as page:
        page.goto(report_of(job.run, tmp_path / "r.html"))
        expect(page.locator(".notice")).to_contain_text(
            re.compile(r"still going when the report was taken, at .*20\d\d.*\d:\d\d")
        )


def test_it_is_compared_with_a_run_of_the_first_release(job, browser, tmp_path):
    shutil.copytree(RELEASED / "finished/run", tmp_path / "old")
    shutil.copytree(job.run, tmp_path / "new", ignore=shutil.ignore_patterns("checkpoints", ".*"))
    with dashboard(tmp_path) as address, watched(browser) as page:
        page.goto(f"{address}/#run=old&run=new")
        old, new = lines(page, "reward")
        assert (len(old), new) == (3, logged(job, "reward_mean"))
        expect(page.locator(".configs tr", has_text="train.samples")).to_have_text(
            "train.samples48"
        )
