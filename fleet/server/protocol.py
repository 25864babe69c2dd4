"""What the protocols share: reading a request, the frame of a reply, and errors.

A parameter that the fleet would not honour is refused, and never ignored. Every failure becomes
OpenAI's error object, with a status that says whether to try again.
"""

import asyncio
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import msgspec
from fastapi import Request
from pydantic import ValidationError
from vllm.exceptions import VLLMClientError

from fleet import ConfigError, ErrorKind, FleetError, PublishRejected, Rollout, Sampling
from fleet.server.text import Detokenizer, Sent
from fleet.types import MAX_TOKENS, PIECE

if TYPE_CHECKING:
    from fleet.server.chat import Chat

Json = dict[str, Any]
Choices = Mapping[int, Rollout]

MAX_BODY_BYTES = 16 << 20
MAX_CHAT_BYTES = 64 << 20  # its images are in it
MAX_CHOICES = 16_384
READ_SECONDS = 120

SAMPLING = {field.name for field in fields(Sampling)} - {"top_logprobs"} | {"logprobs"}
FOR_EACH_TOKEN = "token_ids", "logprobs", "weight_versions", "top_logprobs"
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

# Clients try again after a 5xx, which would hide a non-finite rollout.
STATUSES = {
    ErrorKind.NON_FINITE: 422,
    ErrorKind.PROMPT_TOO_LONG: 400,
    ErrorKind.INVALID_PROMPT: 400,
    ErrorKind.ENGINE_ERROR: 400,
    ErrorKind.CRASHED_ENGINE: 422,
    ErrorKind.TIMEOUT: 504,
}


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, kind: str = "invalid_request", **details: Any
    ) -> None:
        super().__init__(message)
        self.status = status
        readable = message[:2000].encode(errors="backslashreplace").decode()
        self.body = {"error": {"message": readable, "type": kind, "code": status, **details}}


def unsupported(name: str, hint: str = "") -> ApiError:
    name = ascii(name[:100])[1:-1]
    return ApiError(f"{name} is not supported{hint}", kind="unsupported_parameter", param=name)


def rollout_error(index: int, rollout: Rollout) -> ApiError:
    assert rollout.error
    message = f"choice {index} failed with {rollout.error}: {rollout.error_detail}"
    status, version = STATUSES.get(rollout.error, 503), max(rollout.weight_versions, default=None)
    return ApiError(message, status, rollout.error, replica=rollout.replica, weight_version=version)


@contextmanager
def api_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:2])) or "the body"
        raise ApiError(f"{place}: {first['msg']}") from error
    except PublishRejected as error:
        raise ApiError(str(error), 422, "publish_rejected") from error
    except ConfigError as error:
        raise ApiError(str(error)) from error
    except FleetError as error:
        raise ApiError(str(error), 503, "unavailable") from error
    except (TypeError, ValueError, RecursionError, VLLMClientError) as error:
        raise ApiError(str(error)) from error


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> Json:
    too_large = ApiError(f"a request is limited to {limit >> 20} MiB", 413, "too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > limit:
                    raise too_large
        return msgspec.json.decode(data or b"{}", type=dict[str, Any])
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {READ_SECONDS} s", 408) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ApiError(f"the body must be a JSON object: {error}") from None


def only(known: Collection[str], body: Mapping[str, Any], **neutral: Any) -> dict[str, Any]:
    """The known parameters that have a value. Any other must ask for nothing."""
    neutral, accepted = NEUTRAL | neutral, {*known, *WITHOUT_EFFECT}
    for name, value in body.items():
        if name not in accepted and value not in (None, [], {}, neutral.get(name)):
            raise unsupported(name, f", except as {neutral[name]!r}" if name in neutral else "")
    return {name: value for name, value in body.items() if name in known and value is not None}


def sampling_of(values: Mapping[str, Any], top_logprobs: Any) -> Sampling:
    given = {name: values[name] for name in SAMPLING - {"logprobs"} if values.get(name) is not None}
    if given.get("top_k") == -1:
        del given["top_k"]
    if isinstance(biases := given.get("logit_bias"), dict):  # JSON's keys are text
        given["logit_bias"] = {int(t) if t.isdecimal() else t: bias for t, bias in biases.items()}
    if isinstance(constraint := given.get("structured_outputs"), dict):
        given["structured_outputs"] = {kind: value for kind, value in constraint.items() if value}
    return Sampling(**{"max_tokens": MAX_TOKENS, "top_logprobs": top_logprobs or 0, **given})


@dataclass(frozen=True)
class Query:
    """A request to generate, in whichever protocol it came."""

    prompts: list[Any]
    sampling: Sampling
    logprobs: bool = False
    token_ids: bool = False
    tokens_as_ids: bool = False
    stream: bool = False
    usage: bool = False
    """Whether a stream ends with the token counts."""
    routing_start: int = 0
    chat: "Chat | None" = None

    def __post_init__(self) -> None:
        if len(self.prompts) * self.sampling.n > MAX_CHOICES:
            raise ApiError(f"a request is limited to {MAX_CHOICES:,} choices")


@dataclass
class Streamed:
    """How much of a choice has been sent."""

    detokenizer: Detokenizer
    text: Sent
    tokens: int = 0
    offset: int = 0
    """The length of its tokens' names."""


class Reply:
    """Formats a query's rollouts, whole or as the events of a stream."""

    prefix = kind = chunk_kind = ""

    def __init__(self, query: Query, model: str, tokenizer: Any) -> None:
        self._query, self._tokenizer, self.prompts = query, tokenizer, query.prompts
        self._streams: dict[int, Streamed] = {}
        self._token = cache(self._name)
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if query.stream else self.kind,
            "created": int(time.time()),
            "model": model,
        }

    def of(self, choices: Choices) -> Json:
        shaped = [
            self._choice(index, rollout)
            | {"rollout_id": rollout.id or None, "replica": rollout.replica}
            | {"weight_versions": rollout.weight_versions}
            for index, rollout in sorted(choices.items())
        ]
        return self._head | {"choices": shaped, "weight_version": _version(choices)}

    def event(self, index: int, rollout: Rollout) -> Json:
        """Of a piece, or of what the pieces left of the whole rollout."""
        if index not in self._streams:
            self._streams[index] = self._begin_stream(rollout.prompt_ids)
        stream = self._streams[index]
        if rollout.finish_reason == PIECE:
            text = stream.text.add(stream.detokenizer.add(rollout.token_ids))
            new = replace(rollout, text=text, finish_reason=None)
        else:
            lists = {name: getattr(rollout, name)[stream.tokens :] for name in FOR_EACH_TOKEN}
            new = replace(rollout, text=stream.text.rest(rollout.text), **lists)
        event = self._event(index, new, rollout)
        stream.tokens += len(new.token_ids)
        return event

    def usage(self, choices: Choices) -> Json:
        n = self._query.sampling.n
        prompts = sum(len(rollout.prompt_ids) for i, rollout in choices.items() if i % n == 0)
        sampled = sum(len(rollout.token_ids) for rollout in choices.values())
        usage = {"prompt_tokens": prompts, "completion_tokens": sampled}
        usage["total_tokens"] = prompts + sampled
        return self._head | {"choices": [], "usage": usage, "weight_version": _version(choices)}

    def _begin_stream(self, prompt_ids: list[int], **options: bool) -> Streamed:
        sampling = self._query.sampling
        options = {"skip_special_tokens": sampling.skip_special_tokens} | options
        decode = partial(self._tokenizer.decode, **options)
        return Streamed(Detokenizer(decode, prompt_ids, sampling.stop), Sent())

    def _event(self, index: int, new: Rollout, whole: Rollout) -> Json:
        return self.of({index: new})

    def _is_first(self, index: int) -> bool:
        """Whether nothing of this choice has been sent, and so its prompt has not."""
        return not (index in self._streams and self._streams[index].tokens)

    def _choice(self, index: int, rollout: Rollout) -> Json:
        raise NotImplementedError

    def _name(self, token: int) -> str:
        """A token that is part of a character is named by its id, since it has no text."""
        text = "" if self._query.tokens_as_ids else str(self._tokenizer.decode([token]))
        return text if text and "\N{REPLACEMENT CHARACTER}" not in text else f"token_id:{token}"

    def _content(self, rollout: Rollout) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            name = self._token(token)
            whole = name != f"token_id:{token}"
            return {"token": name, "logprob": logprob, "bytes": [*name.encode()] if whole else None}

        if not self._query.logprobs:
            return None
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
            for token, logprob, top in positions(rollout)
        ]
        return {"content": content}


def _version(choices: Choices) -> int:
    return max(rollout.weight_versions[-1] for rollout in choices.values())


def positions(rollout: Rollout) -> list[tuple[int, float, dict[int, float]]]:
    tops = rollout.top_logprobs or [{}] * len(rollout.token_ids)
    return list(zip(rollout.token_ids, rollout.logprobs, tops, strict=True))
