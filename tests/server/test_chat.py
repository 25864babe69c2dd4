"""Chats on real templates. test_live_serve.py has a tool loop on real engines."""

import json
from types import SimpleNamespace

import pytest

from fleet import Rollout
from fleet.config.schema import Serve
from fleet.server.chat import Chats, Conversation
from fleet.server.openai import parse_chat
from tests.models.chat_templates import SCHEMAS, real_template

pytestmark = pytest.mark.contract

ASKED = {"role": "user", "content": "Q"}


class Server:
    def __init__(self, name):
        self.template = real_template(name)
        self.chats = Chats(SimpleNamespace(template=self.template), Serve())

    def ask(self, messages, text="", **body):
        """The prompt's text, and the answer if the model writes this."""
        query = parse_chat({"messages": messages, **body})
        conversation, tokenizer = Conversation(query.chat, self.chats), self.template.tokenizer
        prompt, ids = conversation.token_ids(), tokenizer.encode(text, add_special_tokens=False)
        said = {"text": text.partition("STOP")[0], "finish_reason": "stop"}
        rollout = Rollout(prompt_ids=prompt, token_ids=ids, **said)
        return tokenizer.decode(prompt), conversation.answer(rollout, query.sampling.stop)


@pytest.mark.parametrize("name", ["qwen3", "deepseekv3", "glm4moe"])
def test_a_continued_chat_has_every_new_message(name):
    first, answer = (server := Server(name)).ask([ASKED], "A")
    chat = [ASKED, answer, {"role": "user", "content": "More"}]
    assert server.ask(chat)[0].startswith(first + "A") and "More" in server.ask(chat)[0]
    assert "RULE" in server.ask([*chat[:2], {"role": "system", "content": "RULE"}, chat[2]])[0]


def test_a_stop_string_comes_back_only_in_a_session():
    server = Server("qwen3")
    for body in {}, {"session_id": "a"}:
        _, answer = server.ask([ASKED], "A STOP", stop="STOP", **body)
        assert ("STOP" in server.ask([ASKED, answer, ASKED], **body)[0]) == bool(body)


def test_what_a_grammar_made_is_not_parsed_for_thinking_or_calls():
    server, arguments = Server("qwen3"), {"text": "<think>a</think> <tool_call> \ud83d"}
    calls = json.dumps([{"name": "f", "arguments": arguments}])
    _, answer = server.ask([ASKED], calls, tools=SCHEMAS, tool_choice="required")
    assert json.loads(answer["tool_calls"][0]["function"]["arguments"]) == arguments
    _, answer = server.ask([ASKED], calls, tools=SCHEMAS, response_format={"type": "json_object"})
    assert answer == {"role": "assistant", "content": calls}


def test_a_required_call_may_follow_thinking():
    """An engine with a reasoning parser applies the grammar only from there."""
    written = '<think>Hm</think>[{"name": "f", "arguments": {}}]'
    _, answer = Server("qwen3").ask([ASKED], written, tools=SCHEMAS, tool_choice="required")
    assert (answer["reasoning"], answer["content"], len(answer["tool_calls"])) == ("Hm", None, 1)


def test_the_templates_options_are_each_requests_own():
    server = Server("qwen3")
    plain, _ = server.ask([ASKED], chat_template_kwargs={"enable_thinking": False})
    assert "</think>" in plain and "</think>" not in server.ask([ASKED])[0]
