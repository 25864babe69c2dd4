"""From each route's body to one kind of order. What the fleet would not honour is refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from fleet import Sampling
from fleet.models.prompts import is_unfinished
from fleet.server.refusals import Refusal, unsupported
from fleet.types import MAX_TOKENS

MAX_CHOICES = 16_384
CONTINUING = "a last message is continued if it is the assistant's, and otherwise answered"

SAMPLING = {"n", "max_tokens", "temperature", "top_p", "top_k", "seed", "stop"}
SAMPLING |= {"stop_token_ids", "ignore_eos", "logprobs"}
ANSWER = {"stream", "stream_options", "return_token_ids", "return_tokens_as_token_ids"}
WITHOUT_EFFECT = {"model", "user", "request_id", "session_id", "cache_salt"}
"""The router finds a conversation by its tokens, and no cache outlives its weights."""
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "min_p", "min_tokens"], 0),
    **dict.fromkeys(["repetition_penalty", "length_penalty", "best_of"], 1),
    **dict.fromkeys(["echo", "use_beam_search", "include_stop_str_in_output"], False),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], True),
    "priority": 0,
    "add_generation_prompt": True,
    "tool_choice": "none",
    "response_format": {"type": "text"},
}
"""Clients send these even when they ask for nothing."""


@dataclass(frozen=True)
class Order:
    prompts: list[Any]
    sampling: Sampling
    logprobs: bool = False
    token_ids: bool = False
    tokens_as_ids: bool = False
    stream: bool = False
    usage: bool = False
    """Whether a stream ends with it."""
    routing_start: int = 0

    def __post_init__(self) -> None:
        if len(self.prompts) * self.sampling.n > MAX_CHOICES:
            raise Refusal(f"a request is limited to {MAX_CHOICES:,} choices")


def completion(body: dict[str, Any]) -> Order:
    known = SAMPLING | ANSWER | {"prompt"}
    request = CompletionRequest.model_validate(
        _typed(given := only(known, body, add_special_tokens=True))
    )
    if not (prompt := request.prompt):
        raise Refusal("prompt: it is empty", param="prompt")
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    sampling = _sampling(vars(request) | {"stop": given.get("stop")}, request.logprobs)
    return _order(request, prompts, sampling, logprobs=request.logprobs is not None)


def chat(body: dict[str, Any]) -> Order:
    known = SAMPLING | ANSWER | {"messages", "max_completion_tokens", "top_logprobs"}
    if not (isinstance(messages := body.get("messages"), list) and messages):
        raise Refusal("messages: expected a list of at least one", param="messages")
    continued = is_unfinished(messages := list(map(_message, messages)))
    turn = {"continue_final_message": continued, "add_generation_prompt": not continued}
    for name, value in turn.items():
        if body.get(name) not in (None, value):
            raise unsupported(name, f" as {body[name]!r:.20}: {CONTINUING}")
    given = only(known, body, add_special_tokens=False, **turn)
    request = ChatCompletionRequest.model_validate(_typed(given) | {"messages": []})
    values = vars(request) | {name: given.get(name) for name in ("max_tokens", "stop")}
    if request.max_completion_tokens is not None:
        values["max_tokens"] = request.max_completion_tokens
    sampling = _sampling(values, request.top_logprobs)
    return _order(request, [messages], sampling, logprobs=bool(request.logprobs))


def generate(body: dict[str, Any]) -> Order:
    """vLLM's own model of this body would quietly clamp values, and drop names that it lacks."""
    given = only({"token_ids", "sampling_params", "return_token_ids"}, body, stream=False)
    ids, params = given.get("token_ids"), given.get("sampling_params", {})
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        raise Refusal("token_ids: expected a list of integers", param="token_ids")
    if not isinstance(params, dict):
        raise Refusal("sampling_params: expected an object", param="sampling_params")
    moot = {"skip_special_tokens", "detokenize", "return_token_ids"}  # the answer has only ids
    params = only(SAMPLING | moot | {"routed_experts_prompt_start"}, params)
    start = params.get("routed_experts_prompt_start", 0)
    if type(start) is not int or not 0 <= start <= len(ids):
        raise Refusal(f"routed_experts_prompt_start: must be from 0 to {len(ids)}")
    for name in params.keys() & SAMPLING:
        if isinstance(params[name], bool) != (name == "ignore_eos") or params[name] == "":
            raise Refusal(f"{name}: {params[name]!r:.100} is of the wrong type", param=name)
    sampling = _sampling(params, params.get("logprobs"))
    return Order([ids], sampling, "logprobs" in params, tokens_as_ids=True, routing_start=start)


def only(known: Collection[str], body: Mapping[str, Any], **neutral: Any) -> dict[str, Any]:
    """The known parameters that have a value. Any other must ask for nothing."""
    neutral, accepted = NEUTRAL | neutral, {*known, *WITHOUT_EFFECT}
    for name, value in body.items():
        if name not in accepted and value not in (None, [], {}, neutral.get(name)):
            raise unsupported(name, f", except as {neutral[name]!r}" if name in neutral else "")
    return {name: value for name, value in body.items() if name in known and value is not None}


def _typed(given: dict[str, Any]) -> dict[str, Any]:
    """What vLLM's model is to check. It would allow only four stops, and any stream option."""
    if isinstance(options := given.get("stream_options"), dict):
        only({"include_usage"}, options, continuous_usage_stats=False, include_obfuscation=False)
    return {name: value for name, value in given.items() if name != "stop"}


def _message(message: Any) -> dict[str, Any]:
    match message:
        case {"role": str(), "content": [*parts]}:
            if not all(
                isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
            ):
                raise unsupported("messages.content", ", except as text")
            return {**message, "content": "\n".join(part["text"] for part in parts)}
        case {"role": str(), "content": str()}:
            return dict(message)
    raise Refusal("messages: each needs a role and a content", param="messages")


def _sampling(values: Mapping[str, Any], top_logprobs: Any) -> Sampling:
    given = {name: values[name] for name in SAMPLING - {"logprobs"} if values.get(name) is not None}
    if given.get("top_k") == -1:
        del given["top_k"]
    return Sampling(**{"max_tokens": MAX_TOKENS, "top_logprobs": top_logprobs or 0, **given})


def _order(request: Any, prompts: list[Any], sampling: Sampling, *, logprobs: bool) -> Order:
    return Order(
        prompts,
        sampling,
        logprobs,
        token_ids=bool(request.return_token_ids),
        tokens_as_ids=bool(request.return_tokens_as_token_ids),
        stream=bool(request.stream),
        usage=bool(request.stream_options and request.stream_options.include_usage),
    )
