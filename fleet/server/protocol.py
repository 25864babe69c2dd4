"""What the protocols share: reading a request, and errors.

A parameter that the fleet would not honour is refused, and never ignored. Every failure becomes
OpenAI's error object, with a status that says whether to try again.
"""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import msgspec
from fastapi import Request
from pydantic import ValidationError
from vllm.exceptions import VLLMClientError

from fleet import ConfigError, ErrorKind, FleetError, PublishRejected, Rollout, Sampling
from fleet.types import MAX_TOKENS

if TYPE_CHECKING:
    from fleet.server.chat import Chat

Json = dict[str, Any]

MAX_BODY_BYTES = 16 << 20
MAX_CHAT_BYTES = 64 << 20  # its images are in it
MAX_CHOICES = 16_384
READ_SECONDS = 120

SAMPLING = {field.name for field in fields(Sampling)} - {"top_logprobs"} | {"logprobs"}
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
    model: str | None = None
    """If it is given, only weights of this name may answer."""
    echo: bool = False
    """Whether each choice begins with its prompt."""
    only_echo: bool = False
    """Whether it ends there. A token is sampled all the same, since vLLM must sample one."""

    def __post_init__(self) -> None:
        if len(self.prompts) * self.sampling.n > MAX_CHOICES:
            raise ApiError(f"a request is limited to {MAX_CHOICES:,} choices")

    @property
    def in_pieces(self) -> bool:
        """What is said of the prompt comes only with a whole rollout."""
        return self.stream and not self.echo and self.sampling.prompt_logprobs is None
