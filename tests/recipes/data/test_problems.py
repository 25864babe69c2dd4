import json

import pytest

from fleet import ConfigError
from fleet.config import Task
from fleet.recipes.data.problems import Problem, fingerprint, opening


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_text_parts_are_joined_for_the_model_and_kept_for_the_reward(write, load):
    chat = [{"role": "user", "content": parts("a", "b")}, {"role": "assistant", "content": parts()}]
    (problem,) = load(write("d.jsonl", [{"prompt": chat, "answer": 1}]))
    assert problem.prompt == problem.row["prompt"] == chat
    assert [message["content"] for message in opening(problem, Task())] == ["a\nb", ""]
    assert fingerprint(problem, Task()) == fingerprint(Problem("a b", "1", {}), Task())


def test_the_nulls_that_arrow_adds_to_a_tool_history_do_not_reach_the_model(write, load):
    chat = [{"role": "user", "content": "a"}, calling(x=1), {"role": "tool", "content": "b"}]
    chat.append(calling(y=0))
    (problem,) = load(write("d.parquet", [{"prompt": chat, "answer": 1}]))
    assert problem.prompt[0]["tool_calls"] is None
    assert opening(problem, Task()) == [one | {"content": one["content"] or ""} for one in chat]
    assert fingerprint(problem, Task()) == fingerprint(Problem("a b", "1", {}), Task())


@pytest.mark.parametrize("written", [json.dumps, str])
def test_messages_written_out_as_text_are_refused(written, write, load):
    write("d.jsonl", [{"prompt": written([{"role": "user", "content": "a"}]), "answer": 1}])
    with pytest.raises(ConfigError, match="line 1: 'prompt' holds messages written out as text"):
        load("d.jsonl")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([*parts("a"), {"type": "audio", "text": None}], "text and images, not .*'audio'"),
        (["a"], "a list of text and"),
        (parts(None), "a list of text and"),
        (parts("\ud800"), "surrogate"),
        (None, "a role and a content"),
    ],
)
def test_content_that_is_not_text_is_named(content, message, write, load):
    write("d.jsonl", [{"prompt": [{"role": "user", "content": content}], "answer": 1}])
    with pytest.raises(ConfigError, match=f"line 1: 'prompt' .*{message}"):
        load("d.jsonl")
