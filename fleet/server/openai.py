"""OpenAI's completions and chat completions, with vLLM's additions to them."""

import base64
import io
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.completion import protocol as completion

from fleet import Rollout, Sampling
from fleet.models.messages import NotText, normalize
from fleet.models.prompts import is_unfinished
from fleet.models.responses import Response
from fleet.plan.checks import check_chat_template_kwargs
from fleet.server import protocol
from fleet.server.chat import Chat, Chats, Conversation, calls_schema
from fleet.server.protocol import (
    SAMPLING,
    ApiError,
    Json,
    Query,
    Reply,
    Streamed,
    only,
    sampling_of,
)
from fleet.server.text import Sent
from fleet.types import PIECE

REPLY = {"stream", "stream_options", "return_token_ids", "return_tokens_as_token_ids"}
CHAT = {"messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"}
CHAT |= {"session_id"}
OURS = CHAT | {"stop", "response_format", "structured_outputs", "logit_bias"}
"""We validate these. vLLM would allow only four stops, and quietly clamp a bias."""
CONTINUING = "a last message is continued if it is the assistant's, and otherwise answered"
MAX_TOOLS, MAX_SESSION_CHARS = 1024, 256


def parse_completion(body: Json) -> Query:
    known = SAMPLING | REPLY | {"prompt", "response_format"}
    given = only(known, body, add_special_tokens=True)
    request = completion.CompletionRequest.model_validate(_typed(given))
    if not (prompt := request.prompt):
        raise ApiError("prompt: it is empty", param="prompt")
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    sampling = sampling_of(vars(request) | _ours(given), request.logprobs)
    return _query(request, prompts, sampling, logprobs=request.logprobs is not None)


def parse_chat(body: Json) -> Query:
    known = SAMPLING | REPLY | CHAT | {"max_completion_tokens", "top_logprobs", "response_format"}
    if not (isinstance(messages := body.get("messages"), list) and messages):
        raise ApiError("messages: expected a list of at least one", param="messages")
    continued = is_unfinished(messages := list(map(_message, messages)))
    turn = {"continue_final_message": continued, "add_generation_prompt": not continued}
    for name, value in turn.items():
        if body.get(name) not in (None, value):
            raise protocol.unsupported(name, f" as {body[name]!r:.20}: {CONTINUING}")
    given = only(known, body, add_special_tokens=False, **turn)
    request = chat.ChatCompletionRequest.model_validate(_typed(given) | {"messages": []})
    asked, forced = _chat(messages, given)
    values = vars(request) | {"max_tokens": given.get("max_tokens")} | _ours(given, forced)
    if request.max_completion_tokens is not None:
        values["max_tokens"] = request.max_completion_tokens
    sampling = sampling_of(values, request.top_logprobs)
    query = _query(request, [messages], sampling, logprobs=bool(request.logprobs))
    is_constrained = bool(sampling.structured_outputs.keys() - {"structural_tag"})
    return replace(query, chat=replace(asked, is_constrained=is_constrained))


def _chat(messages: list[Json], given: Json) -> tuple[Chat, Json | None]:
    """With the JSON schema of the calls that `tool_choice` demands, if it demands any."""
    tools, options = given.get("tools", []), given.get("chat_template_kwargs", {})
    if not (isinstance(tools, list) and len(tools) <= MAX_TOOLS and all(map(_is_tool, tools))):
        raise ApiError(f"tools: expected up to {MAX_TOOLS:,} functions with names", param="tools")
    if not isinstance(options, dict):
        raise ApiError("chat_template_kwargs: expected an object", param="chat_template_kwargs")
    check_chat_template_kwargs(options)
    if len(session := str(given.get("session_id", ""))) > MAX_SESSION_CHARS:
        raise ApiError(f"session_id: limited to {MAX_SESSION_CHARS} characters", param="session_id")
    several, called = given.get("parallel_tool_calls") is not False, []
    match choice := given.get("tool_choice", "auto"):
        case "required":
            called = tools
        case {"function": {"name": name}}:
            choice, several = "required", False
            called = [tool for tool in tools if tool["function"]["name"] == name]
    if not called and choice not in ("auto", "none"):
        raise ApiError("tool_choice: expected auto, none, required or one of the tools")
    asked = Chat(messages, tools, choice, several, options, session or None)
    return asked, calls_schema(called, several=several) if called else None


def _is_tool(tool: Any) -> bool:
    match tool:
        case {"type": "function", "function": {"name": str(), **rest}}:
            parameters = rest.get("parameters") or {}
            return isinstance(parameters, dict) and isinstance(parameters.get("$defs", {}), dict)
    return False


def _ours(given: Json, calls: Json | None = None) -> Json:
    """The values for Sampling that vLLM has not validated."""
    constraints = [given.get("structured_outputs"), calls and {"json": calls}]
    match given.get("response_format") or {"type": "text"}:
        case {"type": "json_object"}:
            constraints.append({"json_object": True})
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            constraints.append({"json": schema} if schema else {"json_object": True})
        case other if other != {"type": "text"}:
            raise ApiError("response_format: expected text, json_object, or json_schema with one")
    constraint, *others = [*filter(None, constraints)] or [None]
    if others:
        raise ApiError("give only one of response_format, structured_outputs and a required call")
    ours = {name: given.get(name) for name in ("stop", "logit_bias")}
    return ours | {"structured_outputs": constraint}


def _typed(given: Json) -> Json:
    """The part for vLLM to validate. It would allow any stream option."""
    if isinstance(options := given.get("stream_options"), dict):
        only({"include_usage"}, options, continuous_usage_stats=False, include_obfuscation=False)
    return {name: value for name, value in given.items() if name not in OURS}


def _message(message: Any) -> Json:
    try:
        return normalize(message, paths=False)
    except NotText:
        raise protocol.unsupported("messages.content", ", except as text and images") from None
    except ValueError as error:
        raise ApiError(f"messages: {error}", param="messages") from None


def _query(request: Any, prompts: list[Any], sampling: Sampling, *, logprobs: bool) -> Query:
    return Query(
        prompts,
        sampling,
        logprobs,
        token_ids=bool(request.return_token_ids),
        tokens_as_ids=bool(request.return_tokens_as_token_ids),
        stream=bool(request.stream),
        usage=bool(request.stream_options and request.stream_options.include_usage),
    )


class CompletionReply(Reply):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _choice(self, index: int, rollout: Rollout) -> Json:
        ids: Json = {"token_ids": rollout.token_ids, "prompt_token_ids": None}
        if self._is_first(index):
            ids["prompt_token_ids"] = rollout.prompt_ids
        choice = completion.CompletionResponseChoice(
            index=index,
            text=rollout.text,
            logprobs=self._logprobs(index, rollout) if self._query.logprobs else None,
            finish_reason=rollout.finish_reason,
            routed_experts=_as_npy(rollout),
            **(ids if self._query.token_ids else {}),
        )
        return dict(choice.model_dump())

    def _logprobs(self, index: int, rollout: Rollout) -> Any:
        tokens, stream = list(map(self._token, rollout.token_ids)), self._streams.get(index)
        *offsets, end = accumulate(map(len, tokens), initial=stream.offset if stream else 0)
        if stream:
            stream.offset = end
        return completion.CompletionLogProbs(
            tokens=tokens,
            token_logprobs=rollout.logprobs,
            text_offset=offsets,
            top_logprobs=[
                {self._token(one): value for one, value in (top | {token: logprob}).items()}
                for token, logprob, top in protocol.positions(rollout)
            ],
        )


class ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, query: Query, model: str, tokenizer: Any, chats: Chats) -> None:
        super().__init__(query, model, tokenizer)
        assert query.chat
        self._conversation = Conversation(query.chat, chats)
        self.prompts = [self._conversation.prompt()]
        self._following: dict[int, tuple[Callable[[str], Response], Sent, Sent]] = {}

    def of(self, choices: protocol.Choices) -> Json:
        reply = super().of(choices)
        index, first = next(iter(choices.items()))
        if self._query.token_ids and self._is_first(index):  # vLLM gives a chat's prompt once
            reply["prompt_token_ids"] = first.prompt_ids
        for choice in () if self._query.stream else reply["choices"]:
            _end(choice, "message", self._answer(choices[choice["index"]]))
        return reply

    def _begin_stream(self, prompt_ids: list[int], **options: bool) -> Streamed:
        if self._conversation.is_parsed:  # delimiters may be special tokens
            options["skip_special_tokens"] = False
        return super()._begin_stream(prompt_ids, **options)

    def _event(self, index: int, new: Rollout, whole: Rollout) -> Json:
        answer = None if whole.finish_reason == PIECE else self._answer(whole)
        delta: Json = {"content": new.text}
        if self._conversation.is_only_calls:
            delta = {"content": answer and answer["content"]}
        elif self._conversation.is_parsed:
            delta = self._parsed(index, new, answer)
        if answer and (calls := answer.get("tool_calls")):
            delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(calls)]
        if self._is_first(index):
            delta["role"] = "assistant"
        _end((event := self.of({index: new}))["choices"][0], "delta", delta)
        return event

    def _parsed(self, index: int, new: Rollout, answer: Json | None) -> Json:
        if index not in self._following:
            follow = self._conversation.follow(new.prompt_ids)
            self._following[index] = follow, Sent(stripped=True), Sent(stripped=True)
        follow, content, reasoning = self._following[index]
        if answer is None:
            found = follow(new.text)
            said, thought = content.add(found.content), reasoning.add(found.reasoning)
        else:
            said = content.rest(answer["content"] or "")
            thought = reasoning.rest(answer.get("reasoning", ""))
        delta = {"content": said, "reasoning": thought, "reasoning_content": thought}
        return {name: value for name, value in delta.items() if value}

    def _answer(self, rollout: Rollout) -> Json:
        sampling = self._query.sampling
        cut_at = () if sampling.include_stop_str_in_output else sampling.stop
        return self._conversation.answer(rollout, cut_at)

    def _choice(self, index: int, rollout: Rollout) -> Json:
        choice: Json = chat.ChatCompletionResponseChoice(
            index=index,
            message={"role": "assistant"},
            logprobs=self._content(rollout),
            finish_reason=rollout.finish_reason,
            routed_experts=_as_npy(rollout),
            token_ids=rollout.token_ids if self._query.token_ids else None,
        ).model_dump()
        return choice


def _end(choice: Json, key: str, message: Json) -> None:
    """Give a chat's choice its `message` or its `delta`."""
    blank = choice.pop("message")
    choice[key] = blank | message if key == "message" else message
    if message.get("tool_calls") and choice["finish_reason"] == "stop":
        choice["finish_reason"] = "tool_calls"


def _as_npy(rollout: Rollout) -> str | None:
    """The routed experts, encoded as vLLM does on these routes."""
    if rollout.routed_experts is None:
        return None
    np.save(file := io.BytesIO(), rollout.routed_experts)
    return base64.b64encode(file.getvalue()).decode()
