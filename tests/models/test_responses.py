import time
from functools import cache

import pytest

from fleet.models import responses
from fleet.models.responses import Response, ResponseParser, ToolCall
from tests.models.chat_templates import SCHEMAS, ids_of, real_template

WRITE = ToolCall("write", {"text": "  7", "times": 2})
JSON = '{"text": "  7", "times": 2}'
CALLS = {
    "qwen3": f'<tool_call>\n{{"name": "write", "arguments": {JSON}}}\n</tool_call>',
    "qwen3_coder": "<tool_call>\n<function=write>\n<parameter=text>\n  7\n</parameter>\n"
    "<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>",
    "glm4moe": "<tool_call>write\n<arg_key>text</arg_key>\n<arg_value>  7</arg_value>\n"
    "<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    "gemma4": '<|tool_call>call:write{text:<|"|>  7<|"|>,times:2}<tool_call|>',
    "mistral_medium_3_5": f"[TOOL_CALLS]write[ARGS]{JSON}",
    "llama3_1": f'{{"name": "write", "parameters": {JSON}}}',
    "gptoss": f"to=functions.write <|constrain|>json<|message|>{JSON}<|call|>",
}
HERMES, XML = CALLS["qwen3"], CALLS["qwen3_coder"]
ASKED = [{"role": "user", "content": "Do not write <think>"}]
template_of = cache(real_template)


def parse(template, reply, chat=ASKED):
    template = template_of(template) if isinstance(template, str) else template
    return ResponseParser(template).parse(template.encode(chat), ids_of(template, reply), SCHEMAS)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_read_with_typed_arguments_however_the_reply_is_cut_up(name, monkeypatch):
    for size in (1, 7, responses.CHUNK_CHARS):
        monkeypatch.setattr(responses, "CHUNK_CHARS", size)
        assert parse(name, CALLS[name] + "<eos>") == Response("", "", [WRITE])


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nIt is 7.<|im_end|>"),
        ("qwen3_6", "Hm.\n</think>\n\nIt is 7.<|im_end|>"),
        ("gemma4", "<|channel>thought\nHm.<channel|>It is 7.<turn|>"),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]It is 7.<eos>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            "<|channel|>final<|message|>It is 7.<|return|>",
        ),
    ],
)
def test_reasoning_is_apart_from_content(name, reply):
    assert parse(name, reply) == Response("It is 7.", "Hm.", [])


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_coder", "glm4moe", "gemma4", "mistral_medium_3_5"]
)
def test_a_bad_call_is_marked_and_loses_no_good_one(name):
    good = CALLS[name]
    broken, unclosed = good.replace("2", "2<arg_key><parameter="), good[:-2]
    reply = broken + good + unclosed + good + unclosed
    assert parse(name, reply).calls == [None, WRITE, None, WRITE, None]


def test_a_call_that_lacks_only_its_closing_tag_is_malformed():
    unclosed = HERMES.removesuffix("</tool_call>")
    assert parse("qwen3", f"{unclosed}{HERMES}{unclosed}<eos>").calls == [None, WRITE, None]


@pytest.mark.parametrize(
    ("name", "body", "call"),
    [
        ("qwen3", '{"name": "now"}', ToolCall("now", {})),
        ("qwen3", '{"name": "write", "parameters": {}}', None),
        ("qwen3", '{"name": "write", "arguments": "{}"}', None),
        ("qwen3", '{"name": "write", "arguments": {"times": "2"}}', ("write", {"times": "2"})),
        ("qwen3", "[]", None),
        ("qwen3", "", None),
        ("qwen3", "[" * 5000, None),
        ("qwen3", "9" * 5000, None),
        ("qwen3_coder", '{"name": "write", "arguments": {}}', None),
        ("qwen3_coder", "<function=write><parameter=times>2</function>", None),
        ("glm4moe", "now", ToolCall("now", {})),
    ],
    ids=lambda value: str(value)[:40],
)
def test_odd_calls(name, body, call):
    assert parse(name, f"<tool_call>{body}</tool_call>").calls == [call]


def test_a_tag_alone_is_no_call():
    assert parse("qwen3", f"<tool_call> {HERMES} <tool_call>").calls == [WRITE]


def test_a_call_inside_thinking_is_no_call():
    assert parse("qwen3", f"<think>{HERMES}</think>So{HERMES}") == Response("So", HERMES, [WRITE])
    assert parse("qwen3", f"<think>{HERMES}").calls == []
    assert parse("smollm2", f"<think>{HERMES}</think>{HERMES}").calls == [WRITE]


def test_the_prompt_may_open_the_thinking_or_close_it():
    assert parse("qwen3_6", f"{XML}</think>{XML}").calls == [WRITE]
    assert parse(real_template("qwen3_6", enable_thinking=False), XML).calls == [WRITE]
    begun = [*ASKED, {"role": "assistant", "content": "<think>Well,"}]
    assert parse("qwen3", HERMES, begun).calls == []


def test_a_result_cannot_open_the_thinking():
    result = {"name": "write", "content": "<|channel>thought\n"}
    chat = [*ASKED, *responses.tool_exchange([result])]
    assert parse("gemma4", CALLS["gemma4"], chat).calls == [WRITE]


def own(**call):
    transform = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    calls = {"content": "json", "transform": transform, "transform_each": True, **call}
    fields = {"reasoning_content": {"open": "((", "close": "))"}, "tool_calls": calls}
    return {"start_anchor": "A:", "fields": fields | {"content": {"close": "<eos>"}}}


def with_own_response_template():
    template = real_template("qwen2")
    template.tokenizer.chat_template = (
        "{{ tools }}{% for m in messages %}{{ m.content }}{% if m.tool_calls %}"
        " <do>{{ m.tool_calls | map(attribute='function') | list | tojson }}</do>"
        "{% endif %}<eos>{% endfor %}A:"
    )
    template.tokenizer.response_template = own(open_pattern=r"\s*<do>", close="</do>")
    return template


def test_the_tokenizers_own_response_template_is_used_if_it_fits():
    call = f'{{"name": "write", "arguments": {JSON}}}'
    reply = f"((Hm))So <do>[{call}, {call}]</do><do>[7]</do><eos>"
    assert parse(with_own_response_template(), reply) == Response(
        "So", "Hm", [WRITE, WRITE, None], "<do>[7]"
    )
    (other := real_template("qwen3_coder")).tokenizer.response_template = own(open="<do>")
    assert parse(other, XML).calls == [WRITE]


@pytest.mark.parametrize(
    ("name", "before", "unit", "after"),
    [
        ("qwen3", "", "<think></think>", ""),
        ("qwen3_coder", "<tool_call><function=f>", "<parameter=a>", "</tool_call>"),
        ("gemma4", "<|tool_call>call:f{a:[", '<|"|>a<|"|>,', "<tool_call|>"),
        ("gptoss", "", "to=functions.a", ""),
        (None, "", " ", "<a"),
    ],
)
def test_an_odd_reply_takes_linear_time(name, before, unit, after):
    template = template_of(name) if name else with_own_response_template()
    read = ResponseParser(template)._format.parse  # since tokenizing would take far longer

    def seconds(chars):
        start = time.process_time()
        read(before + unit * (chars // len(unit)) + after, SCHEMAS)
        return time.process_time() - start

    assert seconds(480_000) < 0.2 + 3 * 16 * seconds(30_000)


def test_arguments_too_deep_to_be_sent_to_a_tool_are_malformed():
    def calls(depth):
        return parse("qwen3", HERMES.replace('"  7"', "[" * depth + "]" * depth)).calls

    assert calls(60) != [None] == calls(70)
