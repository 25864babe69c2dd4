"""A chat between text and tokens: its prompt, and the content, thinking and calls of its answer."""

import json
import secrets
import string
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import xxhash

from fleet import ConfigError, Fleet, Rollout
from fleet.config.schema import Serve
from fleet.errors import describe
from fleet.models.dialogue import Dialogue
from fleet.models.messages import Message, images_in, normalize
from fleet.models.prompts import Template, WithImages
from fleet.models.responses import Response, ResponseParser, ToolCall
from fleet.server.protocol import ApiError, Json
from fleet.server.sessions import Sessions, Turn

MAX_TOOL_CHARS = 1 << 20  # they are cached
CALL_ID_CHARS = 9  # as Mistral's templates demand


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Json] = field(default_factory=list)
    tool_choice: str = "auto"
    """Under `required`, a JSON schema holds the answer to a list of calls."""
    parallel_tool_calls: bool = True
    template_options: Json = field(default_factory=dict)
    session: str | None = None
    is_constrained: bool = False
    """Whether a grammar holds from the first token, so that there is nothing to parse."""


class Chats:
    """What the server's chats share. A template's form is probed once for each set of options."""

    def __init__(self, fleet: Fleet, settings: Serve) -> None:
        self.sessions = Sessions(settings.sessions, settings.session_seconds)
        self.parses_reasoning = settings.parse_reasoning

        @lru_cache(64)
        def template(options: str) -> Template:
            return fleet.template.with_options(json.loads(options))

        @lru_cache(64)
        def parser(options: str) -> ResponseParser:
            return ResponseParser(template(options))

        @lru_cache(256)
        def dialogue(options: str, tools: str) -> Dialogue:
            return Dialogue(template(options), json.loads(tools), parser(options))

        self.template, self.parser, self.dialogue = template, parser, dialogue


class Conversation:
    """One request's. Where it continues an answer of ours, its prompt has that answer's tokens."""

    def __init__(self, chat: Chat, chats: Chats) -> None:
        self._chat, self._chats, messages = chat, chats, chat.messages
        self._options, self._tools = json.dumps(chat.template_options), json.dumps(chat.tools)
        if len(self._options) + len(self._tools) > MAX_TOOL_CHARS:
            raise ApiError(f"tools and chat_template_kwargs may have {MAX_TOOL_CHARS:,} characters")
        self._reads_calls = bool(chat.tools) and chat.tool_choice != "none"
        self.is_parsed = (self._reads_calls or chats.parses_reasoning) and not chat.is_constrained
        self.is_only_calls = chat.tool_choice == "required"
        self._digest = xxhash.xxh3_128((self._options + self._tools).encode())
        answered, reasoning, self._news = b"", "", list[Message]()
        for message in messages:
            self._digest.update(_identity(message))
            self._news.append(message)
            if message["role"] == "assistant":
                answered, self._news = self._digest.digest(), []
                reasoning = str(message.get("reasoning") or message.get("reasoning_content") or "")
        # Templates move a system message, and write results in their own way.
        continues = {message["role"] for message in self._news} in ({"user"}, {"tool"})
        self._before = chats.sessions.find(chat.session, answered, reasoning) if continues else None

    def prompt(self) -> Any:
        """A plain chat stays as it is, so that the fleet counts one that it cannot encode."""
        chat = self._chat
        is_plain = not (self._before or chat.tools or chat.template_options)
        return chat.messages if is_plain else self.token_ids()

    def token_ids(self) -> list[int]:
        try:
            if not (before := self._before):
                encode = self._dialogue.begin if self._chat.tools else self._template.encode
                return encode(self._chat.messages)
            ids = before.token_ids()
            return WithImages(ids + self._bridge(ids[-1]), images_in(self._chat.messages))
        except ConfigError as error:
            raise ApiError(str(error).removeprefix("task.")) from None
        except Exception as error:  # a chat template can raise anything
            raise ApiError(describe(error), kind="invalid_prompt") from None

    def follow(self, prompt_ids: list[int]) -> Callable[[str], Response]:
        """For a stream. Calls come only with the whole answer."""
        return self._chats.parser(self._options).follow(prompt_ids)

    def answer(self, rollout: Rollout, stop: Sequence[str]) -> Message:
        """It is remembered, since the next request may continue it."""
        message: Message = {"role": "assistant", "content": rollout.text}
        if self.is_only_calls:
            with suppress(ValueError, RecursionError):  # it was cut off
                thinks = not rollout.text.lstrip().startswith("[")  # under engine.reasoning_parser
                said = self._parsed(rollout, stop) if thinks else message
                written = json.loads(said["content"] or "")
                calls = [_as_openai_has_it(ToolCall(c["name"], c["arguments"])) for c in written]
                message |= said | {"content": None, "tool_calls": calls}
        elif self.is_parsed:
            message |= self._parsed(rollout, stop)
        session, digest = self._chat.session, self._digest.copy()
        # Its tokens have the stop string, which the client never saw. Only a trainer wants those.
        if session or not (stop and rollout.finish_reason == "stop"):
            digest.update(_identity(normalize(message | {"content": message["content"] or ""})))
            turn = Turn(self._before, rollout, message.get("reasoning", ""))
            self._chats.sessions.add(session, digest.digest(), turn)
        return message

    @property
    def _template(self) -> Template:
        return self._chats.template(self._options)

    @property
    def _dialogue(self) -> Dialogue:
        return self._chats.dialogue(self._options, self._tools)

    def _bridge(self, last: int) -> list[int]:
        news, messages = self._news, self._chat.messages
        if not self._chat.tools:
            return self._template.after_reply(last, news)
        if news[0]["role"] != "tool" or images_in(news):
            return self._dialogue.after_reply(last, news)
        calls = messages[-len(news) - 1].get("tool_calls", ())
        names = {call.get("id"): call["function"]["name"] for call in calls}
        return self._dialogue.bridge(
            last, [r | {"name": names.get(r.get("tool_call_id"))} for r in news]
        )

    def _parsed(self, rollout: Rollout, stop: Sequence[str]) -> Message:
        chat, parser = self._chat, self._chats.parser(self._options)
        response = parser.parse(rollout.prompt_ids, rollout.token_ids, chat.tools)
        content, reasoning = (_until(text, stop) for text in response[:2])
        calls = [call for call in response.calls if call and self._reads_calls]
        calls = calls if chat.parallel_tool_calls else calls[:1]
        content = "\n".join(filter(None, [content, response.malformed]))
        message: Message = {"content": content or (None if calls else "")}
        if calls:
            message["tool_calls"] = [*map(_as_openai_has_it, calls)]
        return message | dict.fromkeys(
            ["reasoning", "reasoning_content"] * bool(reasoning), reasoning
        )


def calls_schema(tools: Sequence[Json], *, several: bool) -> Json:
    """For an answer that has to call these tools."""

    def call(function: Json) -> Json:
        arguments = (function.get("parameters") or {"properties": {}}) | {"type": "object"}
        properties = {"name": {"const": function["name"]}, "arguments": arguments}
        return {"type": "object", "properties": properties, "required": [*properties]}

    functions = [tool["function"] for tool in tools]
    shared = (function.get("parameters") or {} for function in functions)
    schema = {"type": "array", "minItems": 1, "items": {"anyOf": [*map(call, functions)]}}
    schema["$defs"] = {name: one for own in shared for name, one in own.get("$defs", {}).items()}
    return schema if several else schema | {"maxItems": 1}


def _identity(message: Message) -> bytes:
    """Clients strip an answer, leave out its thinking, and write its arguments again."""
    content, is_ours = message["content"], message["role"] == "assistant"
    if is_ours and isinstance(content, str):
        calls = [[call.get("id"), call["function"]] for call in message.get("tool_calls", ())]
        message = {"content": content.strip(), "calls": calls}
    return json.dumps(message, sort_keys=True, default=xxhash.xxh3_128_hexdigest).encode()  # images


def _until(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.find(one) for one in stop if one in text), default=None)].rstrip()


def _as_openai_has_it(call: ToolCall) -> Json:
    name = "".join(secrets.choice(string.ascii_letters) for _ in range(CALL_ID_CHARS))
    function = {
        "name": call.name.encode(errors="replace").decode(),
        "arguments": json.dumps(call.arguments),
    }
    return {"id": name, "type": "function", "function": function}
