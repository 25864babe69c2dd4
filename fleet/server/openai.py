"""Reads the requests of OpenAI's completions and chat completions, with vLLM's additions."""

from dataclasses import replace
from typing import Any

from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.completion import protocol as completion

from fleet import Sampling
from fleet.models.messages import NotText, normalize
from fleet.models.prompts import is_unfinished
from fleet.plan.checks import check_chat_template_kwargs
from fleet.server import protocol
from fleet.server.chat import Chat, calls_schema
from fleet.server.protocol import (
    SAMPLING,
    ApiError,
    Json,
    Query,
    only,
    sampling_of,
)

REPLY = {"stream", "stream_options", "return_token_ids", "return_tokens_as_token_ids"}
CHAT = {"messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"}
CHAT |= {"session_id"}
OURS = CHAT | {"stop", "response_format", "structured_outputs", "logit_bias"}
"""We validate these. vLLM would allow only four stops, and quietly clamp a bias."""
CONTINUING = "a last message is continued if it is the assistant's, and otherwise answered"
MAX_TOOLS, MAX_SESSION_CHARS = 1024, 256


def parse_completion(body: Json) -> Query:
    known = SAMPLING | REPLY | {"prompt", "response_format", "echo"}
    given = only(known, body, add_special_tokens=True)
    request = completion.CompletionRequest.model_validate(_typed(given))
    if not (prompt := request.prompt):
        raise ApiError("prompt: it is empty", param="prompt")
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    values, only_echo = vars(request) | _ours(given), request.echo and request.max_tokens == 0
    if request.echo and request.logprobs is not None and request.prompt_logprobs is None:
        values["prompt_logprobs"] = request.logprobs
    sampling = sampling_of(values | ({"max_tokens": 1} if only_echo else {}), request.logprobs)
    query = _query(request, prompts, sampling, logprobs=request.logprobs is not None)
    return replace(query, echo=bool(request.echo), only_echo=bool(only_echo))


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
