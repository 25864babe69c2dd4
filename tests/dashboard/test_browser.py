"""The page in headless Chromium, served by the real command."""

import re
import subprocess
import sys
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from fleet.bench.dashboard import CHROMIUM, chromium, dashboard
from tests.dashboard.test_verdict import BEGAN
from tests.support.live import eventually
from tests.support.runs import ScriptedRun

pytestmark = [pytest.mark.engine, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]

SCRIPT = "</script><script>window.injected = true</script><img src=x onerror='window.injected = 1'>"
expect.set_options(timeout=30_000)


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
    page, errors = browser.new_page(viewport={"width": 1280, "height": 720}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield page
    injected = page.evaluate("window.injected")
    page.close()
    assert (errors, injected) == ([], None)


@pytest.fixture
def run(root, request):
    return ScriptedRun(root / request.node.name, steps=4).step(failing=16, text="abcdef")


@pytest.fixture
def show(page, address):
    def show(run, rest=""):
        page.goto(f"{address}/#run={quote(run.folder.name)}{rest}")
        expect(page.locator("[data-drawn]")).to_have_count(6)

    return show


def chart(page, name, expression):
    return page.locator(f"[data-chart={name}]").evaluate(f"chart => {expression}")


def point(page, share, name="errors"):
    """So far across a chart, and a quarter of the way down."""
    box = page.locator(f"[data-chart={name}] .plot").bounding_box()
    return box["x"] + share * box["width"], box["y"] + box["height"] / 4


def test_the_first_screen_says_when_where_and_after_what(page, show, run):
    run.event("replica_restarting", replica="rollout-0", reason="it died")
    show(run)
    expect(page.locator(".headline")).to_have_text(BEGAN)
    expect(page.locator("[data-chart=heat]")).to_be_in_viewport(ratio=1)
    bars = "chart.chart.layers[0].shapes.map(s => [s.left, s.right, s.top])"
    assert chart(page, "errors", bars) == [[4.6, 5.4, 16]]
    shares = chart(page, "heat", "chart.chart.layers[0].shapes.map(s => s.share)")
    assert shares == [0, 0, 0, 0, 16 / 72, *[0] * 5]
    expect(page.locator(".wide .legend")).to_have_text(["■non_finite", "•reload■restart"])
    for words in ("10.0.0.7", "Nvfp4MoEMethod", "1 / 6", "is padded", "0.25 from the trainer"):
        expect(page.locator(".replicas tr", has_text="rollout-1")).to_contain_text(words)


def test_a_step_opens_to_its_failed_rollouts_with_the_first_bad_token_marked(page, show, run):
    show(run)
    page.mouse.click(*point(page, 0.9))
    expect(page.locator(".rollout")).to_have_count(25)
    assert (
        page.locator(".rollout").evaluate_all("all => all.map(r => r.matches('.failed'))")
        == [True] * 16 + [False] * 9
    )
    expect(page.locator(".completion mark").first).to_have_text("c")
    page.get_by_text("more →").click()
    page.reload()
    expect(page.locator(".step")).to_contain_text("page 2 of 6")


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
    assert page.evaluate("[scrollY >= 300, Bokeh.documents.length]") == [True, 6]


def test_errors_show_while_their_step_is_open(page, show, root):
    show(run := ScriptedRun(root / "open", steps=1), "&step=2")
    bars = "chart.chart.layers[0]?.shapes.map(s => s.top)"
    for failed, tag in (2, "train"), (4, "eval"):
        run.generate(failing=2, tag=tag)
        expect(page.locator(".rollout.failed")).to_have_count(failed)
        eventually(lambda: chart(page, "errors", bars) == [failed])  # noqa: B023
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


def test_two_runs_lie_side_by_side_and_a_silent_one_is_called_so(page, address, root, run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("time.time", lambda: 1e9)
        ScriptedRun(root / "abandoned", steps=2)
    page.goto(address)
    for name in ("abandoned", run.folder.name):
        page.get_by_label(f"compare {name}").check()
    page.get_by_text("Compare two").click()
    expect(page.locator(".headline")).to_have_text(["no errors in 2 steps and 288 rollouts", BEGAN])
    expect(page.locator(".notice")).to_contain_text("has stopped reporting")
    left, right = (column.bounding_box() for column in page.locator(".run").all())
    assert (left["y"], left["x"] + left["width"] <= right["x"]) == (right["y"], True)


def test_a_report_is_one_file_that_needs_no_server(page, run, tmp_path):
    run.step(failing=1, text=SCRIPT)
    command = [sys.executable, "-m", "fleet", "report", run.folder, "-o", tmp_path / "r.html"]
    subprocess.run(command, check=True, timeout=100)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(f"{(tmp_path / 'r.html').as_uri()}#step=6")
    expect(page.locator("[data-drawn]")).to_have_count(6)
    expect(page.locator(".headline")).to_have_text(BEGAN)
    expect(page.locator(".completion").first).to_have_text(SCRIPT)
    assert [url for url in requests if not url.startswith(("file:", "data:"))] == []
