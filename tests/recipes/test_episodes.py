"""Episodes, over a fleet whose turns are scripted."""

import json
from types import SimpleNamespace

import pytest

from fleet import Rollout, Sampling
from fleet.config import Task
from fleet.models.dialogue import Dialogue
from fleet.models.prompts import Template
from fleet.profiles.kimi_k3.miniature import byte_tokenizer
from fleet.recipes import episodes
from fleet.recipes.data.problems import Problem
from fleet.recipes.episodes import EpisodeRunner
from fleet.recipes.rewards.replies import Replies
from fleet.recipes.scoring import Progress
from fleet.recipes.task import load_task
from tests.models.chat_templates import real_template

pytestmark = pytest.mark.anyio

ADD = "tests.support.task:add"


def call(a, b):
    return f"<tool_call>{json.dumps({'name': 'add', 'arguments': {'a': a, 'b': b}})}</tool_call>"


async def play(prompt, *turns, opens="", special=(), family=None, **keys):
    """The episode, all its text, and the arguments of its reward. The answer is 18."""
    tokenizer, script, jobs = byte_tokenizer(320), iter(turns), []
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = tokenizer.chat_template.replace("<assistant>", f"<assistant>{opens}")
    tokenizer = real_template(family).tokenizer if family else tokenizer
    template, task = Template(tokenizer), load_task(Task(**keys), 0)

    async def stream(prompts, *_, **__):
        (given,), ids = prompts, [*tokenizer(next(script)).input_ids, tokenizer.eos_token_id]
        given = given if isinstance(given[0], int) else template.encode(given)
        text = tokenizer.decode(ids, skip_special_tokens=True)
        yield 0, Rollout(prompt_ids=given, token_ids=ids, text=text, finish_reason="stop")

    async def run(job):
        jobs.append(job)
        return await job.run()

    dialogue = Dialogue(template, task.schemas) if task.tools else None
    runner = EpisodeRunner(
        SimpleNamespace(stream=stream), task, run, None, dialogue, 1e9, Replies(template)
    )
    ((episode,),) = await runner.run(
        [Problem(prompt, "18", {})], Sampling(), "train", Progress(0, 1)
    )
    whole = tokenizer.decode(episode.rollout.prompt_ids + episode.rollout.token_ids)
    return episode, whole, jobs[-1].arguments


def begun(text):
    return [{"role": "user", "content": "Q"}, {"role": "assistant", "content": text}]


async def test_calls_past_the_limit_are_answered_and_counted():
    calls = "".join(call(1000, index) for index in range(70))
    episode, text, _ = await play("Q", calls, "18", tools=[ADD])
    assert "\n1063\n" in text and "\n1064\n" not in text
    assert text.count("error: not run: a turn may make only 64 calls") == episode.tool_errors == 6


async def test_calls_in_the_last_turn_are_counted():
    episode, _, _ = await play("Q", call(1, 2), call(3, 4) * 2, tools=[ADD], max_turns=2)
    assert (len(episode.turns), episode.tool_errors) == (2, 2)


async def test_xml_calls_run_and_rewards_see_them_as_trls_do():
    good = (
        "<tool_call>\n<function=add>\n<parameter=a>\n9\n</parameter>\n"
        "<parameter=b>\n9\n</parameter>\n</function>\n</tool_call>"
    )
    first = f"Perhaps {good}</think>{call(1, 2)}{good}"
    keys = {"tools": [ADD], "reward": "tests.support.task:anything", "family": "qwen3_6"}
    asked = [{"role": "user", "content": [{"type": "text", "text": "Q"}]}]
    episode, _, given = await play(asked, first, f"Again {good}</think>18", **keys)
    question, calling, refused, result, last = given["messages"]
    made = {"type": "function", "function": {"name": "add", "arguments": {"a": 9, "b": 9}}}
    assert question == {"role": "user", "content": "Q"}
    assert calling == {"role": "assistant", "content": first, "tool_calls": [made]}
    assert refused["name"] == "unknown" and "as <tool_call>\n<function=" in refused["content"]
    assert result == {"role": "tool", "name": "add", "content": "18"}
    assert "tool_calls" not in last and episode.tool_errors == 1


async def test_a_result_that_is_cut_off_says_so(monkeypatch):
    monkeypatch.setattr(episodes, "MAX_RESULT_CHARS", 3)
    _, text, _ = await play("Q", call(12345, 0), "18", tools=[ADD])
    assert "123\n[cut off, of 5 characters]" in text


@pytest.mark.parametrize("tools", [[], [ADD]])
async def test_an_unfinished_message_is_continued_and_is_one_message_to_the_reward(tools):
    reward = "tests.support.task:anything"
    _, text, given = await play(begun("It is"), " 18", tools=tools, reward=reward)
    assert text.endswith("<user>Q<assistant>It is 18<eos>")
    assert (given["completion"], given["messages"]) == (" 18", begun("It is 18"))


@pytest.mark.parametrize(
    ("prompt", "keys", "wrong", "right"),
    [
        ("Q", {"opens": "<think>\n"}, r"so \boxed{18}", "so 99</think>18"),
        ("<user>Q<assistant><think>Well,", {}, " it is 18", " 99?</think>18"),
        ("Q. Assistant: <think>", {"chat": False}, "18", "99</think>18"),
        ("Begin with <think> if you like", {}, "99", "18"),
        (begun("<think>18 and"), {}, " 18", "</think>18"),
        (begun(r"Not 18, but \boxed{"), {}, "99} or 18", "18}, not 99"),
        (begun("There are 18."), {}, "", " So 18."),
        ("Q", {"special": ["[THINK]", "[/THINK]"]}, "[THINK]18[/THINK]", "[THINK]9[/THINK]18"),
    ],
)
async def test_a_built_in_reward_knows_what_the_prompt_left_open(prompt, keys, wrong, right):
    for reply, earned in (wrong, 0), (right, 1):
        episode, _, _ = await play(prompt, reply, reward="math", **keys)
        assert episode.reward == earned
