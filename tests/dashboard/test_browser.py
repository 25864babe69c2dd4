"""The page on scripted runs, for what a real one cannot be made to do quickly."""

import re
import shutil
import time
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from fleet import Reward
from fleet.runs.records import read_steps
from tests.dashboard.test_verdict import BEGAN
from tests.support.browser import (
    CHARTS,
    PHONE,
    RELEASED,
    bars,
    chart,
    ids,
    needs_chromium,
    report_of,
)
from tests.support.live import eventually
from tests.support.runs import ScriptedRun

pytestmark = [pytest.mark.engine, needs_chromium]

SCRIPT = "</script><script>window.injected = true</script><img src=x onerror='window.injected = 1'>"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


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


def test_a_comparison_shows_only_the_settings_that_differ(page, address, root):
    for name, samples in ("quick", 1), ("slow", 8):
        config = f"{{model: m, run_dir: {name}, train: {{samples: {samples}, prompts: 4}}}}"
        ScriptedRun(root / name, config=config).step()
    long_ago(root, "abandoned")
    page.goto(f"{address}/#run=quick&run=slow&run=abandoned")
    expect(page.locator(".configs tbody tr")).to_have_text(
        [re.compile(r"^train.samples18.$"), re.compile(r"^train.prompts44.$")]
    )
    expect(page.locator(".notice")).to_contain_text("has stopped reporting")


def test_a_failed_check_comes_first_among_a_steps_checks(page, show, run):
    run.event("verified", version=6, checks=["digests"], replicas={"rollout-0": {}})
    run.event("check_failed", replica="rollout-1", version=6, check="digests", detail="w differs")
    show(run, "&step=6&view=checks")
    rows = ["6rollout-1✕ digests: w differs", "6rollout-0✓ digests"]
    expect(page.locator(".step tbody tr")).to_contain_text(rows)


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


def test_a_completion_stays_text_in_a_report(page, run, tmp_path):
    page.goto(f"{report_of(run.step(1, SCRIPT).folder, tmp_path / 'r.html')}#step=6")
    expect(page.locator(".completion").first).to_have_text(SCRIPT)
