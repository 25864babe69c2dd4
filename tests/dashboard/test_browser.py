"""The page on scripted runs, for what a real one cannot be made to do quickly."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from fleet import ErrorKind, Reward
from fleet.bench.dashboard import chromium, dashboard
from fleet.runs.records import read_steps
from tests.dashboard.test_verdict import BEGAN
from tests.support.browser import (
    PHONE,
    bars,
    chart,
    ids,
    lines,
    needs_chromium,
    place_of,
    settle,
    watched,
)
from tests.support.live import eventually
from tests.support.runs import ScriptedRun

pytestmark = [pytest.mark.engine, needs_chromium]

SCRIPT = "</script><script>window.injected = true</script><img src=x onerror='window.injected = 1'>"
RELEASED = Path(__file__).parents[1] / "released"
CHARTS = 9


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def address(root):
    with dashboard(root) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with watched(browser) as page:
        yield page


@pytest.fixture
def run(root, request):
    return ScriptedRun(root / request.node.name, steps=4).step(failing=16, text="abcdef")


@pytest.fixture
def show(page, address):
    def show(run, rest=""):
        page.goto(f"{address}/#run={quote(run.folder.name)}{rest}")
        expect(page.locator("[data-drawn]")).to_have_count(CHARTS)

    return show


def long_ago(root, name):
    with pytest.MonkeyPatch.context() as patch:
        then = time.time() - 3.5 * 3600
        patch.setattr("time.time", lambda: then)
        return ScriptedRun(root / name, steps=2)


def report_of(folder, file):
    command = [sys.executable, "-m", "fleet", "report", folder, "-o", file]
    subprocess.run(command, check=True, timeout=100)
    return file.as_uri()


def point(page, share, name="errors"):
    """So far across a chart, and a quarter of the way down."""
    box = page.locator(f"[data-chart={name}] .plot").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 4


def test_the_first_screen_says_when_where_and_after_what(page, show, run):
    run.event("replica_restarting", replica="rollout-0", reason="it died")
    show(run)
    expect(page.locator(".headline")).to_have_text(BEGAN)
    expect(page.locator("[data-chart=heat]")).to_be_in_viewport(ratio=1)
    assert bars(page, "errors") == {"non_finite": {5: 16}}
    shares = chart(page, "heat", "chart.chart.layers[0].shapes.map(s => s.share)")
    assert shares == [0, 0, 0, 0, 16 / 72, *[0] * 5]
    expect(page.locator(".wide .legend")).to_have_text("•reload■restart")
    for words in ("10.0.0.7", "Nvfp4MoEMethod", "1 / 6", "is padded", "0.25 from the trainer"):
        expect(page.locator(".replicas tr", has_text="rollout-1")).to_contain_text(words)


def test_a_step_opens_to_its_failed_rollouts_with_the_first_bad_token_marked(page, show, run):
    show(run)
    page.mouse.click(*point(page, 0.9))
    expect(page.locator(".rollout")).to_have_count(32)
    assert (
        page.locator(".rollout").evaluate_all("all => all.map(r => r.matches('.failed'))")
        == [True] * 16 + [False] * 16
    )
    expect(page.locator(".completion mark").first).to_have_text("c")
    page.get_by_text("more →").click()
    page.reload()
    expect(page.locator(".step")).to_contain_text("page 2 of 5")


def test_it_updates_by_itself_and_keeps_its_zoom_and_scroll(page, show, run):
    show(run)
    page.mouse.move(*point(page, 0.35))
    page.mouse.down()
    page.mouse.move(*point(page, 0.72), steps=3)
    page.mouse.up()
    page.wait_for_url("**from=2&to=4")
    expect(page.locator("[data-chart=time]")).to_have_attribute(
        "data-drawn", re.compile(r"\[1\.4,")
    )
    page.evaluate("scrollTo(0, 300)")
    before = page.locator("[data-chart=reward]").bounding_box()
    run.step()
    expect(page.locator(".summary")).to_contain_text("6 steps")
    expect(page.locator("[data-chart=time]")).to_have_attribute("data-drawn", re.compile(r'",6,'))
    assert chart(
        page, "reward", "[chart.view.model.x_range.start, chart.view.model.x_range.end]"
    ) == pytest.approx([1.4, 4.6])
    assert page.locator("[data-chart=reward]").bounding_box() == pytest.approx(before, abs=1)
    expect(page.locator("[data-chart=metric]")).to_have_attribute("data-drawn", re.compile(r'",6,'))
    plots = page.locator(".plot").count()
    assert page.evaluate("[scrollY >= 300, Bokeh.documents.length]") == [True, plots]


def test_errors_show_while_their_step_is_open(page, show, root):
    show(run := ScriptedRun(root / "open", steps=1), "&step=2")
    for failed, tag in (2, "train"), (4, "eval"):
        run.generate(failing=2, tag=tag)
        expect(page.locator(".rollout.failed")).to_have_count(failed)
        eventually(lambda: bars(page, "errors") == {"non_finite": {2: failed}})  # noqa: B023
    expect(page.locator(".headline")).to_contain_text("step 2: 2 of 144 rollouts non-finite")
    run.step()
    expect(page.locator(".summary")).to_contain_text(
        "2 steps · version 2 · 432 rollouts · 2 errors"
    )


def test_an_empty_run_says_so(page, show, root):
    show(ScriptedRun(root / "empty"))
    expect(page.locator(".headline")).to_have_text("no step has ended yet")


def test_a_torn_last_line_counts_once_it_is_whole(page, show, run):
    whole = (steps := run.folder / "steps.jsonl").read_bytes()
    steps.write_bytes(whole[:-40])
    show(run)
    expect(page.locator(".verdict")).to_have_text("✓no errors in 4 steps and 576 rollouts")
    with open(steps, "ab") as file:
        file.write(whole[-40:])
    expect(page.locator(".headline")).to_have_text(BEGAN)


def test_a_completion_and_a_runs_name_stay_text(page, show, root):
    run = ScriptedRun(root / "<img src=x onerror=window.injected=1> & co").step(1, SCRIPT)
    show(run, "&step=1")
    expect(page.locator("h1")).to_have_text(run.folder.name)
    for index in (0, 1):  # from its tokens, and from its text
        expect(page.locator(".completion").nth(index)).to_have_text(SCRIPT)
    expect(page.locator("details pre").first).to_have_text("<b>prompt</b> 143")


def test_rewards_metrics_and_configs_stay_text(page, address, show, root):
    run = ScriptedRun(root / "texts", config=f"model: {SCRIPT!r}")
    reward = Reward(0, parts={SCRIPT: 1, "other": 2}, error=SCRIPT)
    run.reward(run.group(SCRIPT, ["a"]), [reward]).end(**{SCRIPT: 1})
    show(run, f"&step=1&text={quote(SCRIPT)}")
    for part in ".reason", ".earned", ".gist", ".metrics select":
        expect(page.locator(part)).to_contain_text(SCRIPT)
    ScriptedRun(root / "plain")
    page.goto(f"{address}/#run=texts&run=plain")
    expect(page.locator(".configs")).to_contain_text(SCRIPT)


def test_a_long_runs_heat_map_keeps_its_one_bad_step_and_opens_where_it_is_clicked(
    page, show, root
):
    run = ScriptedRun(root / "long", steps=100).step(failing=1)
    for _ in range(29):
        run.step()
    show(run)
    cells = chart(page, "heat", "chart.chart.layers[0].shapes.map(s => [s.left, s.right, s.step])")
    assert cells == [[0.5, 100.5, 0], [100.5, 101.5, 101], [101.5, 130.5, 0], [0.5, 130.5, 0]]
    page.mouse.click(*point(page, 0.5, "heat"))
    page.wait_for_url(re.compile(r"step=6\d"))


def test_a_tooltip_stays_text(page, show, root):
    run = ScriptedRun(root / "tooltip", steps=1)
    (steps := run.folder / "steps.jsonl").write_text(
        steps.read_text().replace('"errors": {}', f'"errors": {{"{SCRIPT}": 1}}', 1)
    )
    show(run)
    page.mouse.move(*point(page, 0.5))
    expect(page.locator(".bk-tooltip-content")).to_have_text(f"step 1: {SCRIPT} 1")


def test_open_step_scrolls_there_each_time(page, show, run):
    page.set_viewport_size(PHONE)
    show(run)
    for unfold in False, True, False:  # which changes the address
        page.evaluate("scrollTo(0, 0)")
        expect(page.locator(".step h2")).not_to_be_in_viewport()
        page.get_by_text("Open step 5").click()
        expect(page.locator(".step h2")).to_be_in_viewport()
        expect(page.locator(".rollout")).to_have_count(32)
        if unfold:
            page.locator("summary").first.click()
            page.wait_for_url("**open=*")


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

    for name in "clean", "clean too":
        run = ScriptedRun(root / name)
        for _ in range(3):
            run.reward(run.group("Q", ["a", "bb"]), [0, 1]).end(reward_mean=0.5, zeal=1)
    page.goto(address)
    go("clean")
    expect(page.locator(".verdict.good")).to_be_visible()
    go("From", "2", "Enter")
    go("Step", "1", "Enter")
    expect(page.locator(".step h2")).to_have_text("Step 1")
    go("Sort", "ArrowDown")
    expect(page.locator(".completion")).to_have_text(["bb", "a"])
    go("Checks")
    expect(page.locator(".step")).to_contain_text("Gap to the trainer")
    go("Figures")
    go("zeal")
    settle(page)
    assert (lines(page, "metric")[0][3], place_of(page)["from"]) == (1, "2")
    go("Latest step")
    go("follow this prompt")
    expect(page.locator(".group")).to_have_count(3)
    go("1-0-0-1")
    expect(page.locator(".completion")).to_have_text(["bb"])
    for words, key in ("all runs", "Enter"), ("compare clean", " "), ("compare clean too", " "):
        go(words, key)
    go("Compare 2")
    expect(page.locator(".configs")).to_have_text("They are the same.")


def test_a_tokenizer_that_is_cut_short_leaves_ids_and_a_note(page, show, run):
    (file := run.folder / "tokenizer.json").write_bytes(file.read_bytes()[:100])
    show(run, "&step=5")
    expect(page.locator(".step .notice")).to_contain_text(
        "Tokens are shown as ids, since tokenizer"
    )
    expect(page.locator(".rollout")).to_have_count(32)
    expect(page.locator(".completion").first).to_have_text(re.compile(r"^(\d+ ){6}$"))


def test_an_unknown_run_takes_the_place_of_the_last_one(page, show, run):
    show(run)
    page.evaluate("location.hash = 'run=nowhere'")
    expect(page.locator("main")).to_have_text("No such run: nowhere")
    page.go_back()
    expect(page.locator(".headline")).to_have_text(BEGAN)


def test_two_kinds_of_error_add_up_wherever_they_are_counted(page, address, show, root):
    run = ScriptedRun(root / "two kinds").generate(8, "abc")
    run.group("Q", [""] * 6, error=ErrorKind.PROMPT_TOO_LONG, replica=None)
    show(run.end(), "&step=1")
    expect(page.locator(".headline")).to_contain_text("8 of 150 rollouts non-finite")
    expect(page.locator(".headline")).to_contain_text("also 6 refused as too long")
    kinds = "(8 non-finite and 6 refused as too long)"
    expect(page.locator(".summary .title")).to_contain_text(f"14 errors {kinds}")
    expect(page.locator(".counts")).to_have_text(f"14 of 150 rollouts failed {kinds}")
    ScriptedRun(root / "one error").step(1, "abc")
    page.goto(address)
    expect(page.locator("tr", has_text="two kinds")).to_contain_text(f"In all, 14 errors {kinds}.")
    expect(page.locator("tr", has_text="one error")).to_contain_text("In all, 1 error (")


def test_on_a_phone_the_list_gives_each_runs_state_above_its_tick(page, address, root):
    long_ago(root, "killed")
    ScriptedRun(root / "done", steps=2).close()
    ScriptedRun(root / "stopped", steps=2).close(interrupted=True)
    (crashed := ScriptedRun(root / "broken", steps=2).step(1, "abc")).event("halted", reason="OOM!")
    crashed.close()
    page.set_viewport_size(PHONE)
    page.goto(address)
    states = {"killed": "stopped reporting", "done": "finished", "stopped": "interrupted"}
    for name, state in (states | {"broken": "crashed"}).items():
        row = page.locator("tr", has=page.get_by_role("link", name=name, exact=True))
        expect(row.locator(".badge")).to_have_text(state)
        badge, sign = (row.locator(part).bounding_box() for part in (".badge", ".sign"))
        assert badge["y"] + badge["height"] <= sign["y"]
        assert badge["x"] + badge["width"] <= PHONE["width"]
    expect(row).to_contain_text("OOM!")
    cells = page.locator("tr", has=page.get_by_label("compare killed", exact=True)).locator("td")
    assert cells.all_text_contents()[3:6] == ["0.1", "2", "3 hours ago"]
    page.get_by_role("link", name="broken", exact=True).click()
    expect(page.locator(".notice")).to_have_text(re.compile("This run crashed at"))
    expect(page.locator(".summary")).to_contain_text("OOM!")
    page.get_by_text("Open step 3").click()
    expect(page.locator(".rollout")).to_have_count(32)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_runs_are_compared_on_one_scale_with_the_difference_of_their_configs(page, address, root):
    for name, seconds, failing in ("quick", 14, 1), ("slow", 92, 8):
        config = f"{{model: m, run_dir: {name}, train: {{samples: {failing}, prompts: 4}}}}"
        steps = ScriptedRun(root / name, config=config).step(failing, "abc").folder / "steps.jsonl"
        timed = re.sub(r'(?<="seconds": {"step": )[^,]+', str(seconds), steps.read_text())
        steps.write_text(timed)
    long_ago(root, "abandoned")
    page.goto(address)
    for name in "quick", "slow", "abandoned":
        page.get_by_label(f"compare {name}", exact=True).check()
    page.get_by_text("Compare 3").click()
    assert lines(page, "errors") == [{1: 1}, {1: 8}, {1: 0, 2: 0}]
    assert lines(page, "time")[:2] == [{1: 14}, {1: 92}]
    heights = "[0, 14, 92].map(y => chart.view.frame.y_scale.compute(y))"
    ground, quick, slow = chart(page, "time", heights)
    assert (ground - slow) / (ground - quick) == pytest.approx(92 / 14, rel=0.01)
    assert lines(page, "reward")[2] == {1: 0, 2: 0.1} and len(lines(page, "kl")) == 3
    expect(page.locator("[data-chart=time] .legend")).to_have_text("●quick◆slow■abandoned")
    expect(page.locator(".configs tbody tr")).to_have_text(
        [re.compile(r"^train.samples18.$"), re.compile(r"^train.prompts44.$")]
    )
    expect(page.locator(".notice")).to_contain_text("has stopped reporting")


def test_each_of_two_runs_pages_alone(page, address, root, run):
    (short := ScriptedRun(root / "short")).group("Q", ["a", "b"])
    short.end()
    page.goto(f"{address}/#run=short&run={run.folder.name}&step=1")
    page.get_by_text("more →").click()
    expect(page.locator(".step").last).to_contain_text("page 2 of 5")
    expect(page.locator(".step").first.locator(".completion")).to_have_text(["a", "b"])
    assert "page" not in place_of(page)


def test_a_failed_check_comes_first_among_a_steps_checks(page, show, run):
    run.event("verified", version=6, checks=["digests"], replicas={"rollout-0": {}})
    run.event("check_failed", replica="rollout-1", version=6, check="digests", detail="w differs")
    show(run, "&step=6&view=checks")
    rows = ["6rollout-1✕ digests: w differs", "6rollout-0✓ digests"]
    expect(page.locator(".step tbody tr")).to_contain_text(rows)


@pytest.mark.parametrize(
    ("metric", "sound", "unsound", "words"),
    [
        ("mismatch_kl", 0.001, 0.02, "the trainer has risen from 0.001 to 0.02 (since step 8)"),
        ("entropy", 2.0, 0.1, "entropy has collapsed from 2 to 0.1 (since step 8)"),
        ("no_signal_fraction", 0.2, 0.9, "90% of groups have no signal"),
    ],
)
def test_the_verdict_warns_before_anything_fails(page, show, root, metric, sound, unsound, words):
    run = ScriptedRun(root / metric)
    for value in [sound] * 5 + [unsound] * 4:
        run.end(**{metric: value})
    show(run)
    expect(page.locator(".verdict.warning .headline")).to_contain_text(words)


@pytest.mark.parametrize(("saved", "state"), [("finished/run", "closed"), ("killed", "reporting")])
def test_a_run_of_the_first_release_opens_whole(page, address, root, saved, state):
    folder = shutil.copytree(RELEASED / saved, root / f"released-{state}")
    steps = read_steps(folder)
    page.goto(f"{address}/#run={folder.name}")
    expect(page.locator("[data-drawn]")).to_have_count(CHARTS)
    expect(page.locator(".summary .badge")).to_contain_text(state)
    for step in steps:
        page.evaluate(f"location.hash = 'run={folder.name}&step={step['step']}'")
        assert len(ids(page)) == sum(one["rollouts"] for one in [step, *step["tags"].values()])
        page.get_by_role("link", name="Figures").click()
        for name in step["metrics"]:
            expect(page.locator(".step").get_by_role("link", name=name, exact=True)).to_be_visible()
    if state == "closed":
        page.evaluate(f"location.hash = 'run={folder.name}&step=2&view=checks'")
        expect(page.locator(".step tbody tr")).to_contain_text(["did not record which"] * 2)
        page.evaluate(f"location.hash = 'run={folder.name}&step=1&tag=eval'")
        page.get_by_text("follow this prompt").first.click()
        expect(page.locator(".group b").first).to_contain_text("step 1")
        assert [one.split("-")[0] for one in ids(page)] == ["1", "4"]


def test_a_report_is_one_file_that_offers_only_what_it_holds(page, run, tmp_path):
    address, requests = report_of(run.step(1, SCRIPT).folder, tmp_path / "r.html"), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{address}#step=6")
    expect(page.locator("[data-drawn]")).to_have_count(CHARTS)
    expect(page.locator(".headline")).to_have_text(BEGAN)
    expect(page.locator(".notice")).to_contain_text("still going when the report was taken, at")
    expect(page.locator(".completion").first).to_have_text(SCRIPT)
    expect(page.locator(".step")).to_contain_text("A report holds only these first 32.")
    expect(page.get_by_text(re.compile("more →|follow this prompt|Search"))).to_have_count(0)
    page.get_by_role("link", name="Checks").click()
    expect(page.locator(".step tbody tr")).to_have_count(2)
    assert [url for url in requests if not url.startswith(("file:", "data:"))] == []
