"""Which rollouts `/api/rollouts` gives, and what it says of them."""

import io

import pytest
from PIL import Image

from fleet import Reward
from fleet.dashboard import search
from tests.dashboard.test_app import client_of
from tests.support.runs import ScriptedRun


@pytest.fixture
def run(tmp_path):
    return ScriptedRun(tmp_path / "mine")


@pytest.fixture
def ask(run):
    def ask(**query):
        run.writer.save()
        answer = client_of(run.folder).get("/api/rollouts", params={"name": "mine", **query})
        return answer.raise_for_status().json()

    return ask


def texts(page):
    return [rollout["text"] for rollout in page["rollouts"]]


def test_a_sort_leaves_rollouts_without_the_value_to_the_end(run, ask):
    run.reward(run.group("Q", ["a", "bbb", "cc"]), [Reward(-1, advantage=2), None, 5])
    assert texts(ask(step=1, sort="reward")) == ["a", "cc", "bbb"]
    assert texts(ask(step=1, sort="-reward")) == ["cc", "a", "bbb"]
    assert texts(ask(step=1, sort="-length")) == ["bbb", "cc", "a"]
    assert texts(ask(step=1, sort="-advantage"))[0] == "a"


def test_two_draws_of_a_prompt_are_two_groups_and_single_samples_are_one(run, ask):
    run.reward(run.group("Q", "ab") + run.group("Q", "cd"), [0, 0, 1, 1])
    run.reward(run.group("R", "e") + run.group("R", "f"), [0, 1])  # as TRL asks for them
    groups = [one["group"] for one in ask(step=1)["rollouts"] if "group" in one]
    assert [(group["size"], group["reward"]) for group in groups] == [(2, 0), (2, 1), (2, 0.5)]
    assert texts(ask(step=1, only="no_signal")) == [*"abcd"]
    assert texts(ask(step=1, only="signal")) == [*"ef"]


def test_a_page_of_whole_groups_cuts_only_one_that_is_larger_than_a_page(run, ask):
    for prompt, size in enumerate([20, 20, 40]):
        run.group(str(prompt), "a" * size)
    pages = [ask(step=1, whole_groups=True, page=page) for page in range(1, 6)]
    assert [len(texts(page)) for page in pages] == [20, 20, 32, 8, 0]


def test_an_episode_that_spans_a_publish_is_shown_once_and_its_tools_result_is_found(run, ask):
    (first,) = run.group("Q", ["call"])
    run.end().reward(run.group("QcallRESULT", ["done"]), [Reward(1, earlier_turns=[first.id])])
    (episode,) = (found := ask(text="result"))["rollouts"]
    assert (episode["prompt"], episode["text"], found["total"]) == ("Q", "done", 2)
    assert episode["earlier_turns"] == [{"written": "call", "given": "RESULT"}]
    assert (episode["tokens"], episode["versions"]) == (8, [0, 1])
    assert texts(before := ask(step=1)) == [] and "later step" in before["notes"][0]


def test_a_reward_that_fails_a_step_late_is_shown_where_the_verdict_counts_it(run, ask):
    rollouts = run.group("Q", "ab")
    run.end().group("R", "c")
    run.reward(rollouts, [1, Reward(0, error="late")]).end()
    page = ask(step=2)
    assert (texts(page), page["failed_late"], page["notes"]) == (["b", "c"], 1, [])


def test_failed_rewards_that_were_only_counted_still_add_up(run, ask):
    run.group("Q", "abcdef")
    run.end(reward_errors=5)
    page = ask(step=1)
    assert (page["failed"], page["total"]) == (5, 6) and "without naming" in page["notes"][0]


def test_a_search_covers_the_latest_steps_and_says_where_to_go_on(run, ask, monkeypatch):
    monkeypatch.setattr(search, "MOST_ROLLOUTS", 4)
    for step in "12345":
        run.group("Q", [f"é{step}", "other"])
        run.end()
    (run.folder / "rollouts/step-000002.parquet").write_bytes(b"torn")
    assert (texts(page := ask(text="É")), page["earlier"]) == (["é4", "é5"], 3)
    assert (texts(page := ask(text="É", until=3)), page["earlier"]) == (["é3"], 1)
    assert page["notes"][0].startswith("Step 2 was not searched: cannot read")


def test_an_image_is_stored_once_tells_prompts_apart_and_is_noted_if_it_is_lost(run, ask):
    for colour in "red", "red", "blue":
        Image.new("RGB", (800, 600), colour).save(file := io.BytesIO(), "PNG")
        run.group("Q", "ab", images=(file.getvalue(),))
    red, again, blue = (one for one in ask(step=1)["rollouts"] if "group" in one)
    assert red["prompt_hash"] == again["prompt_hash"] != blue["prompt_hash"]
    assert red["group"]["images"] == again["group"]["images"] != blue["group"]["images"]
    first, _ = (run.folder / "images").glob("*/*")
    first.unlink()
    assert "An image cannot be read" in ask(step=1)["notes"][0]
