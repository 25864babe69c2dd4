"""The page on what a user's own loop left at each of its stages, beside a run of the first release.

tests/support/outside_trainer.py has the loop.
"""

import re
import shutil
import signal
import subprocess
import sys
from statistics import median
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from fleet.runs.records import read_steps
from tests.support.browser import (
    CHARTS,
    PHONE,
    RELEASED,
    chart,
    ids,
    lines,
    needs_chromium,
    place_of,
    report_of,
    settle,
)
from tests.support.live import descendants, eventually, running

pytestmark = [pytest.mark.engine, needs_chromium]

BEGAN = "step 11: 8 of 54 rollouts non-finite"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "log"


@pytest.fixture(scope="module")
def root(tiny_llama, tmp_path_factory, log):
    root = tmp_path_factory.mktemp("runs")
    command = [sys.executable, "-m", "tests.support.outside_trainer", tiny_llama, root]
    with (
        open(log, "w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as driver,
    ):
        try:
            eventually(lambda: (root / "clean").exists() or driver.poll(), seconds=400)
            processes = descendants(driver.pid) if driver.poll() is None else []
            assert driver.wait(200) == -signal.SIGKILL, log.read_text()
        finally:
            driver.kill()
    eventually(lambda: not running(processes))
    shutil.copytree(RELEASED / "finished/run", root / "released")
    return root


@pytest.fixture
def show(page, address):
    def show(name, rest=""):
        page.goto(f"{address}/#run={quote(name)}{rest}")
        expect(page.locator("[data-drawn]")).to_have_count(CHARTS)

    return show


def row_of(page, name):
    return page.locator("tr", has=page.get_by_role("link", name=name, exact=True))


def logged(folder, name):
    steps = read_steps(folder)
    return {step["step"]: step["metrics"][name] for step in steps if name in step["metrics"]}


def test_the_verdict_and_the_log_warn_before_anything_fails(page, show, root, log):
    def change(name):
        values = [*logged(root / "drifting", name).values()]
        return f"from {median(values[:5]):.2g} to {median(values[-5:]):.2g} (since step 8)"

    show("drifting")
    figures = {"trainer has risen ": change("mismatch_kl"), "has collapsed ": change("entropy")}
    share = median([*logged(root / "drifting", "no_signal_fraction").values()][-3:])
    expect(page.locator(".headline")).to_contain_text(f"{share:.0%} of groups")
    for words, rest in (figures | {"groups have no signal": ""}).items():
        expect(page.locator(".verdict.warning")).to_contain_text(words + rest)
        assert log.read_text().count(words) == 1
    expect(page.locator(".verdict")).to_contain_text("There were no errors in 9 steps")


def test_open_step_scrolls_there_each_time(page, show):
    page.set_viewport_size(PHONE)
    show("killed")
    for unfold in False, True, False:  # which changes the address
        page.evaluate("scrollTo(0, 0)")
        expect(page.locator(".step h2")).not_to_be_in_viewport()
        page.get_by_text("Open step 11").click()
        expect(page.locator(".step h2")).to_be_in_viewport()
        expect(page.locator(".rollout.failed")).to_have_count(14)
        if unfold:
            page.locator("summary").first.click()
            page.wait_for_url("**open=*")


def test_a_prompt_of_one_long_word_does_not_widen_a_phones_page(page, show):
    page.set_viewport_size(PHONE)
    show("killed", "&step=11")
    expect(page.locator(".gist").first).to_have_text(re.compile(r"\S{60}"))
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_the_keyboard_reaches_every_view_of_a_clean_run(page, address, root):
    def go(words, *keys):
        """Tab on to the control with this text or label, and use it."""
        name = "(e => e.ariaLabel ?? e.labels?.[0]?.textContent ?? e.textContent)"
        settle(page)
        for _ in range(400):
            if page.evaluate(f"{name}(document.activeElement)") == words:
                break
            page.keyboard.press("Tab")
        else:
            pytest.fail(f"Tab does not reach {words}")
        for key in keys or ["Enter"]:
            page.keyboard.press(key)

    page.goto(address)
    go("clean")
    expect(page.locator(".verdict.good")).to_be_visible()
    go("From", "2", "Enter")
    go("Step", "1", "Enter")
    expect(page.locator(".step h2")).to_have_text("Step 1")
    go("Sort", "ArrowDown")
    settle(page)
    rewards = [float(text.split()[-1]) for text in page.locator(".earned b").all_text_contents()]
    assert rewards == sorted(rewards, reverse=True) and len(set(rewards)) > 1
    go("Checks")
    expect(page.locator(".step")).to_contain_text("Gap to the trainer")
    go("Figures")
    go("entropy")
    eventually(lambda: lines(page, "metric")[0][3] == logged(root / "clean", "entropy")[3])
    assert place_of(page)["from"] == "2"
    go("Latest step")
    go("follow this prompt")
    assert {one.split("-")[0] for one in ids(page)} >= {*"1234"}
    go("1-0-0-1")
    assert ids(page) == ["1-0-0-1"]
    for words, key in ("all runs", "Enter"), ("compare clean", " "), ("compare drifting", " "):
        go(words, key)
    go("Compare 2")
    expect(page.locator(".configs")).to_have_text("They are the same.")


def test_a_tokenizer_that_is_cut_short_leaves_ids_and_a_note(page, show, root):
    file = shutil.copytree(root / "killed", root / "torn") / "tokenizer.json"
    file.write_bytes(file.read_bytes()[:100])
    show("torn", "&step=11&only=failed&replica=rollout-0")
    expect(page.locator(".step .notice")).to_contain_text("shown as ids, since tokenizer")
    expect(page.locator(".completion")).to_have_text([re.compile(r"^\s*\d[\d\s]*$")] * 8)
    page.locator("summary").first.click()
    expect(page.locator("details pre").first).to_have_text("5 6")


def test_an_unknown_run_takes_the_place_of_the_last_one(page, show):
    show("killed")
    page.evaluate("location.hash = 'run=nowhere'")
    expect(page.locator("main")).to_have_text("No such run: nowhere")
    page.go_back()
    expect(page.locator(".headline")).to_contain_text(BEGAN)


def test_two_kinds_of_error_add_up_wherever_they_are_counted(page, address, show):
    show("killed", "&step=11")
    expect(page.locator(".headline")).to_contain_text(BEGAN)
    expect(page.locator(".headline")).to_contain_text("also 6 refused as too long")
    in_the_step = "14 of 54 rollouts failed (8 non-finite and 6 refused as too long)"
    expect(page.locator(".counts")).to_have_text(in_the_step)
    in_all = "15 errors (8 non-finite and 7 refused as too long)"
    expect(page.locator(".summary .title")).to_contain_text(in_all)
    page.goto(address)
    expect(row_of(page, "killed")).to_contain_text(f"In all, {in_all}.")
    expect(row_of(page, "one error")).to_contain_text("In all, 1 error (")


def test_each_replicas_rollouts_are_counted_after_the_first_view(page, show):
    show("killed")
    expect(page.locator(".replicas .of")).to_have_text(f"of {11 * 40 + 8}")


def test_the_list_gives_each_runs_reward_steps_and_age(page, address, root):
    page.goto(address)
    reward = float(f"{logged(root / 'clean', 'reward_mean')[5]:.3g}")
    cells = [f"{reward:g}", "5", re.compile(r"^just now$|^\d+ minutes? ago$")]
    expect(row_of(page, "clean").locator("td:nth-child(n+4):nth-child(-n+6)")).to_have_text(cells)


def test_groups_are_filtered_by_their_signal(page, show, root):
    for step in 5, 9:
        without = round(40 * logged(root / "drifting", "no_signal_fraction")[step])
        for only, count in ("no_signal", without), ("signal", 40 - without):
            show("drifting", f"&step={step}&only={only}")
            assert len(ids(page)) == min(32, count)


def test_runs_are_compared_on_one_scale(page, address, root):
    names = "killed", "one error", "released"
    page.goto(address)
    for name in names:
        page.get_by_label(f"compare {name}", exact=True).check()
    page.get_by_text("Compare 3").click()
    errors = [{step: n for step, n in line.items() if n} for line in lines(page, "errors")]
    assert errors[:2] == [{10: 1, 11: 14}, {10: 1}]
    seconds = [{s["step"]: s["seconds"]["step"] for s in read_steps(root / n)} for n in names]
    assert lines(page, "time") == seconds
    for name, tallest in ("errors", 14), ("time", max(max(one.values()) for one in seconds)):
        assert tallest <= chart(page, name, "chart.view.model.y_range.end") < 1.2 * tallest
    expect(page.locator("[data-chart=time] .legend")).to_have_text("●killed◆one error■released")
    for name, metric in ("kl", "mismatch_kl"), ("reward", "reward_mean"):
        assert lines(page, name)[0] == logged(root / "killed", metric)


def test_each_of_two_runs_pages_alone(page, address):
    page.goto(f"{address}/#run=released&run=clean&step=2")
    short, long = (page.locator(".step").nth(column).locator(".rollout") for column in (0, 1))
    expect(long).to_have_count(32)
    expect(short.first).to_be_visible()
    before = short.all_text_contents()
    page.get_by_text("more →").click()
    expect(page.locator(".step").last).to_contain_text("page 2 of 2")
    assert (short.all_text_contents(), long.count()) == (before, 8)


def test_a_report_is_one_file_that_offers_only_what_it_holds(page, root, tmp_path):
    address, requests = report_of(root / "killed", tmp_path / "r.html"), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{address}#step=11")
    expect(page.locator("[data-drawn]")).to_have_count(CHARTS)
    expect(page.locator(".headline")).to_contain_text(BEGAN)
    expect(page.locator(".step")).to_contain_text("A report holds only these first")
    expect(page.get_by_text(re.compile("more →|follow this prompt|Search"))).to_have_count(0)
    page.get_by_role("link", name="Checks").click()
    expect(page.locator(".step tbody tr").last).to_contain_text("rollout-0✓ digests")
    assert [url for url in requests if not url.startswith(("file:", "data:"))] == []


def test_on_a_phone_the_list_says_above_its_tick_that_a_run_has_gone_silent(page, address):
    page.set_viewport_size(PHONE)
    page.goto(address)
    for name in "killed", "clean":
        row = row_of(page, name)
        expect(row.locator(".badge")).to_have_text("stopped reporting", timeout=120_000)
        badge, sign = (row.locator(part).bounding_box() for part in (".badge", ".sign"))
        assert badge["y"] + badge["height"] <= sign["y"]
        assert badge["x"] + badge["width"] <= PHONE["width"]
    expect(row.locator(".sign")).to_have_text("✓")
    page.get_by_role("link", name="killed", exact=True).click()
    expect(page.locator(".notice")).to_contain_text("has stopped reporting")
