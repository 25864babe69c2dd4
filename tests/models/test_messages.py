import numpy as np
import pyarrow as pa
import pytest

from fleet.models.messages import normalize
from tests.models.chat_templates import real_template


def calling(arguments, **keys):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **keys}


def history(arguments, **keys):
    asked, result = {"role": "user", "content": "Q"}, {"role": "tool", "content": "7"}
    return [asked, calling(arguments, **keys), result]


@pytest.mark.parametrize("container", [list, np.array])
def test_text_parts_are_joined(container):
    parts = container([{"type": "text", "text": "a"}, {"type": "text", "text": "b", "url": None}])
    assert normalize({"role": "user", "content": parts}) == {"role": "user", "content": "a\nb"}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "llama3_1", "deepseekv3"])
def test_tool_history_encodes_alike_in_every_form(name):
    template, plain = real_template(name), history({"abc": 12}, content="")
    as_arrow, _ = pa.array([plain, history({"other": "x"})]).to_pylist()
    assert as_arrow[1]["tool_calls"][0]["function"]["arguments"] == {"abc": 12, "other": None}
    ids = template.encode(plain)
    assert "abc" in template.tokenizer.decode(ids)
    for form in (as_arrow, history({"abc": 12}), history('{"abc":12}', content=None)):
        assert template.encode(form) == ids


def test_a_null_that_was_written_in_json_stays():
    once = normalize(calling('{"a": null}'))
    assert normalize(once) == once == calling({"a": None}, content="")


def test_a_call_may_be_only_its_function():
    bare = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    assert normalize(bare) == calling({}, content="")


def test_an_empty_list_of_calls_is_no_calls():
    said = {"role": "assistant", "content": "It is"}
    assert normalize(said | {"tool_calls": []}) == said


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Hi", "a role and a content"),
        ({"content": "Hi"}, "a role and a content"),
        ({"role": "user", "content": None}, "a role and a content"),
        ({"role": "user", "content": [{"type": "image"}]}, "holds no image"),
        ({"role": "user", "content": [{"type": "audio"}]}, "text and images, not .*audio"),
        ({"role": "user", "content": 7}, "text and images, not 7"),
        ({"role": "user", "content": nested(2000)}, "nested too deeply"),
        ({"role": "assistant", "tool_calls": "f"}, "must be a list"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "with a name"),
        (calling("{"), "must be a JSON object"),
        (calling("[1]"), "must be a JSON object"),
    ],
)
def test_a_bad_message_is_refused_with_the_cause(message, cause):
    with pytest.raises(ValueError, match=cause):
        normalize(message)


@pytest.mark.parametrize("name", ["smolvlm", "idefics3", "llava_next"])
@pytest.mark.parametrize("content", ["QUESTION", [{"type": "text", "text": "QUESTION"}]])
def test_a_template_that_reads_only_parts_still_gets_the_text(name, content):
    template = real_template(name)
    ids = template.encode([{"role": "user", "content": content}])
    assert "QUESTION" in template.tokenizer.decode(ids)
