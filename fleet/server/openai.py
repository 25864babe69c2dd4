"""OpenAI's completions and chat completions, with vLLM's additions to them."""

import base64
import io
from itertools import accumulate
from typing import Any

import numpy as np
from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.completion import protocol as completion

from fleet import Rollout, Sampling
from fleet.models.messages import NotText, normalize
from fleet.models.prompts import is_unfinished
from fleet.server import protocol
from fleet.server.protocol import SAMPLING, ApiError, Json, Query, Reply, only, sampling_of

REPLY = {"stream", "stream_options", "return_token_ids", "return_tokens_as_token_ids"}
CONTINUING = "a last message is continued if it is the assistant's, and otherwise answered"


def parse_completion(body: Json) -> Query:
    known = SAMPLING | REPLY | {"prompt"}
    given = only(known, body, add_special_tokens=True)
    request = completion.CompletionRequest.model_validate(_typed(given))
    if not (prompt := request.prompt):
        raise ApiError("prompt: it is empty", param="prompt")
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    sampling = sampling_of(vars(request) | {"stop": given.get("stop")}, request.logprobs)
    return _query(request, prompts, sampling, logprobs=request.logprobs is not None)


def parse_chat(body: Json) -> Query:
    known = SAMPLING | REPLY | {"messages", "max_completion_tokens", "top_logprobs"}
    if not (isinstance(messages := body.get("messages"), list) and messages):
        raise ApiError("messages: expected a list of at least one", param="messages")
    continued = is_unfinished(messages := list(map(_message, messages)))
    turn = {"continue_final_message": continued, "add_generation_prompt": not continued}
    for name, value in turn.items():
        if body.get(name) not in (None, value):
            raise protocol.unsupported(name, f" as {body[name]!r:.20}: {CONTINUING}")
    given = only(known, body, add_special_tokens=False, **turn)
    request = chat.ChatCompletionRequest.model_validate(_typed(given) | {"messages": []})
    values = vars(request) | {name: given.get(name) for name in ("max_tokens", "stop")}
    if request.max_completion_tokens is not None:
        values["max_tokens"] = request.max_completion_tokens
    sampling = sampling_of(values, request.top_logprobs)
    return _query(request, [messages], sampling, logprobs=bool(request.logprobs))


def _typed(given: Json) -> Json:
    """The part for vLLM to validate. It would allow only four stops, and any stream option."""
    if isinstance(options := given.get("stream_options"), dict):
        only({"include_usage"}, options, continuous_usage_stats=False, include_obfuscation=False)
    return {name: value for name, value in given.items() if name != "stop"}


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
        ids = {"token_ids": rollout.token_ids, "prompt_token_ids": rollout.prompt_ids}
        choice = completion.CompletionResponseChoice(
            index=index,
            text=rollout.text,
            logprobs=self._logprobs(rollout) if self._query.logprobs else None,
            finish_reason=rollout.finish_reason,
            routed_experts=_as_npy(rollout),
            **(ids if self._query.token_ids else {}),
        )
        return dict(choice.model_dump())

    def _logprobs(self, rollout: Rollout) -> Any:
        tokens = list(map(self._token, rollout.token_ids))
        return completion.CompletionLogProbs(
            tokens=tokens,
            token_logprobs=rollout.logprobs,
            text_offset=list(accumulate(map(len, tokens[:-1]), initial=0)),
            top_logprobs=[
                {self._token(one): value for one, value in (top | {token: logprob}).items()}
                for token, logprob, top in protocol.positions(rollout)
            ],
        )


class ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def of(self, choices: protocol.Choices) -> Json:
        reply = super().of(choices)
        if self._query.token_ids:  # vLLM gives a chat's prompt once
            reply["prompt_token_ids"] = next(iter(choices.values())).prompt_ids
        return reply

    def _choice(self, index: int, rollout: Rollout) -> Json:
        choice: Json = chat.ChatCompletionResponseChoice(
            index=index,
            message={"role": "assistant", "content": rollout.text},
            logprobs=self._content(rollout),
            finish_reason=rollout.finish_reason,
            routed_experts=_as_npy(rollout),
            token_ids=rollout.token_ids if self._query.token_ids else None,
        ).model_dump()
        if self._query.stream:
            choice["delta"] = choice.pop("message")
        return choice


def _as_npy(rollout: Rollout) -> str | None:
    """The routed experts, encoded as vLLM does on these routes."""
    if rollout.routed_experts is None:
        return None
    np.save(file := io.BytesIO(), rollout.routed_experts)
    return base64.b64encode(file.getvalue()).decode()
