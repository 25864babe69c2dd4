"""Users' functions in real Ray actors, and an episode with a tool on a real replica."""

import asyncio
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from fleet import Fleet, Sampling
from fleet.config import Task, Timeouts
from fleet.models.dialogue import Dialogue
from fleet.models.prompts import Template
from fleet.recipes.episodes import EpisodeRunner
from fleet.recipes.functions import Function, FunctionCall
from fleet.recipes.metrics import record_training
from fleet.recipes.sandbox import Sandbox
from fleet.recipes.scoring import Progress
from fleet.recipes.task import load_task
from tests.support.browser import viewing
from tests.support.models import save, taught, tiny_model

pytestmark = pytest.mark.engine

MAX_MODEL_LEN = 512


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    config = {
        "model": save(tiny_model("qwen3_moe"), tmp_path_factory.mktemp("model")),
        "run_dir": tmp_path_factory.mktemp("run"),
        "pools": {"rollout": {}},
        "engine": {"max_model_len": MAX_MODEL_LEN, "enable_return_routed_experts": True},
    }
    with Fleet.start(config) as fleet:
        yield fleet


@pytest.fixture
def sandbox(fleet, tmp_path):
    sandbox = Sandbox([], 2, Timeouts(reward=2), tmp_path / "task.log")
    yield sandbox
    sandbox.close()


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("name", "trouble", "failure"),
    [
        ("moody", ["raise", "hang", "crash"], ["KeyError", "unfinished after 2 s", "process died"]),
        ("moody_async", ["raise", "wait"], ["KeyError", "unfinished after 2 s"]),
        ("moody_async", ["sleep", "crash"], ["unfinished after 2 s", "process died"]),
    ],
)
async def test_a_call_that_raises_hangs_or_crashes_fails_alone(sandbox, name, trouble, failure):
    function = Function.find("task.reward", f"tests.support.task:{name}")
    sound = ["1"] * (100 if "wait" in trouble else 3)  # which take too long one after another
    jobs = [FunctionCall(function, {"completion": text}, float) for text in [*trouble, *sound]]
    outcomes = await asyncio.wait_for(
        asyncio.gather(*map(sandbox.run, jobs)), 20 + len(trouble) * 10
    )
    assert all(words in outcome.failure for words, outcome in zip(failure, outcomes, strict=False))
    assert outcomes[len(trouble) :] == [(1.0, None)] * len(sound)


XML_TEMPLATE = (
    "{{ tools[0].function.name if tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call><function={{ c.function.name }}>"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>"
    "{% endfor %}</function></tool_call>{% endfor %}<eos>{% endfor %}<assistant>"
)
XML_CALL = (
    "<tool_call><function=add><parameter=a>3</parameter><parameter=b>4</parameter>"
    "</function></tool_call>"
)
JSON_CALL = '<tool_call>{"name":"add","arguments":{"a":3,"b":4}}</tool_call>'


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("chat_template", "call"), [(None, JSON_CALL), (XML_TEMPLATE, XML_CALL)], ids=["json", "xml"]
)
async def test_an_episode_keeps_its_tokens_through_a_tool_and_masks_the_rest(
    fleet, sandbox, chat_template, call
):
    task = load_task(Task(tools=["tests.support.task:add"]), 0)
    problem = task.source.draw(1, 1)[0]._replace(prompt="3+4", answer="7")
    template = Template(tokenizer := fleet.tokenizer, chat_template=chat_template)
    dialogue = Dialogue(template, task.schemas if chat_template else [{"name": "add"}])
    # Token 300 is spelled like five others, so tokenizing the text again would lose it.
    first = [300, *tokenizer(call).input_ids, 0]
    bridge = dialogue.bridge(0, [{"name": "add", "content": "7"}])
    last = [*tokenizer("It is 7").input_ids, 0]
    prompt = dialogue.begin([{"role": "user", "content": "3+4"}])
    given = set(range(len(first), len(first) + len(bridge)))
    tokens = first + bridge + last
    written = [len(prompt) + place for place in range(len(tokens)) if place not in given]
    fleet.publish(taught(prompt + tokens, written))

    runner = EpisodeRunner(fleet, task, sandbox.run, None, dialogue, MAX_MODEL_LEN)
    greedy = Sampling(max_tokens=120, temperature=0)
    ((episode,),) = await runner.run([problem], greedy, "train", Progress(0, 1))
    assert (episode.rollout.prompt_ids, episode.rollout.token_ids) == (prompt, tokens)
    assert (episode.given, len(episode.turns), episode.reward) == (given, 2, 1)
    assert len(episode.rollout.logprobs) == len(tokens)
    record_training(runner, [[episode]], [])

    cramped = replace(runner, max_model_len=len(prompt + first + bridge))
    hurried = replace(runner, task=replace(task, settings=Task(max_turns=1)))
    for limited in (cramped, hurried):
        ((episode,),) = await limited.run([problem], greedy, "train", Progress(0, 1))
        assert (episode.rollout.token_ids, episode.reward) == (first, 0)
    ((episode,),) = await replace(hurried, task=replace(task, tools={})).run(
        [problem], greedy, "train", Progress(0, 1)
    )
    assert episode.tool_errors and "no tool is named" in tokenizer.decode(episode.rollout.token_ids)

    def look():
        with viewing(fleet.run_dir, f"step={fleet.status().step}&sort=-reward") as page:
            shown = page.locator(".rollout").first
            expect(shown).to_contain_text(re.compile("reward 1 .*2 turns"))
            expect(shown.locator(".written")).to_contain_text(call)
            expect(shown.locator(".given")).to_have_text(tokenizer.decode(bridge))
            expect(shown.locator(".completion")).to_have_text("It is 7")

    await asyncio.to_thread(look)
