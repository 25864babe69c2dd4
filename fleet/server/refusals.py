"""Every failure as OpenAI's error object, with a status that says whether to try again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError
from vllm.exceptions import VLLMClientError

from fleet import ErrorKind, FleetError, PublishRejected, Rollout

# Clients try again after a 5xx, which would hide a non-finite rollout.
STATUSES = {
    ErrorKind.NON_FINITE: 422,
    ErrorKind.PROMPT_TOO_LONG: 400,
    ErrorKind.INVALID_PROMPT: 400,
    ErrorKind.ENGINE_ERROR: 400,
    ErrorKind.TIMEOUT: 504,
}


class Refusal(Exception):
    def __init__(
        self, message: str, status: int = 400, kind: str = "invalid_request", **details: Any
    ) -> None:
        super().__init__(message)
        self.status = status
        readable = message[:2000].encode(errors="backslashreplace").decode()
        self.body = {"error": {"message": readable, "type": kind, "code": status, **details}}


def unsupported(name: str, hint: str = "") -> Refusal:
    name = ascii(name[:100])[1:-1]
    return Refusal(f"{name} is not supported{hint}", kind="unsupported_parameter", param=name)


def of_rollout(index: int, rollout: Rollout) -> Refusal:
    assert rollout.error
    return Refusal(
        f"choice {index} failed with {rollout.error}: {rollout.error_detail}",
        STATUSES.get(rollout.error, 503),
        rollout.error,
        replica=rollout.replica,
        weight_version=max(rollout.weight_versions, default=None),
    )


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][:2])) or "the body"
        raise Refusal(f"{place}: {first['msg']}") from error
    except PublishRejected as error:
        raise Refusal(str(error), 422, "publish_rejected") from error
    except FleetError as error:
        raise Refusal(str(error), 503, "unavailable") from error
    except (TypeError, ValueError, RecursionError, VLLMClientError) as error:
        raise Refusal(str(error)) from error
