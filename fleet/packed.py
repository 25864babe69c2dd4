"""Rollouts between an engine and a client, without a Python object for each token."""

import pickle
from array import array
from collections.abc import Iterable
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from fleet.types import ErrorKind, Rollout

WIDTH = 4  # of a token id, and of a logprob, which vLLM computes in FP32


def pack(values: Iterable[Any], kind: str = "i") -> bytes:
    """`kind` is "i" for token ids, and "f" for logprobs."""
    return array(kind, values).tobytes()


def unpack(data: bytes, kind: str = "i") -> list[Any]:
    return array(kind, data).tolist()


def _token_ids(data: bytes) -> list[int]:
    """Lists that share their integers take a fifth of the memory."""
    ids = np.frombuffer(data, np.int32)
    return _integers(int(ids.max(initial=0)).bit_length()).take(ids).tolist()  # type: ignore[no-any-return]


@cache
def _integers(bits: int) -> Any:
    return np.arange(1 << bits).astype(object)


def _pickled(positions: list[Any]) -> bytes:
    return pickle.dumps(positions) if positions else b""


def _unpickled(data: bytes) -> list[Any]:
    return pickle.loads(data) if data else []


class Packed(NamedTuple):
    """A Rollout."""

    prompt_ids: bytes = b""
    token_ids: bytes = b""
    logprobs: bytes = b""
    text: str = ""
    finish_reason: str | None = None
    weight_versions: tuple[tuple[int, int], ...] = ()
    """Each version, and how many tokens in a row it sampled."""
    replica: str | None = None
    error: ErrorKind | None = None
    error_detail: str | None = None
    top_logprobs: bytes = b""
    """Pickled, if there are any."""
    routed_experts: Any = None
    id: str = ""
    images: tuple[bytes, ...] = ()
    prompt_logprobs: bytes = b""
    """Pickled too."""

    @classmethod
    def of(cls, rollout: Rollout) -> "Packed":
        spans = groupby(rollout.weight_versions)
        return cls(**vars(rollout))._replace(
            prompt_ids=pack(rollout.prompt_ids),
            token_ids=pack(rollout.token_ids),
            logprobs=pack(rollout.logprobs, "f"),
            weight_versions=tuple((version, len([*tokens])) for version, tokens in spans),
            top_logprobs=_pickled(rollout.top_logprobs),
            prompt_logprobs=_pickled(rollout.prompt_logprobs),
        )

    def unpack(self, prompt_ids: list[int] | None = None) -> Rollout:
        versions: list[int] = []
        for version, count in self.weight_versions:
            versions += [version] * count
        lists: dict[str, Any] = {
            "prompt_ids": unpack(self.prompt_ids) if prompt_ids is None else prompt_ids,
            "token_ids": _token_ids(self.token_ids),
            "logprobs": unpack(self.logprobs, "f"),
            "weight_versions": versions,
            "top_logprobs": _unpickled(self.top_logprobs),
            "prompt_logprobs": _unpickled(self.prompt_logprobs),
        }
        return Rollout(**self._asdict() | lists)

    @property
    def tokens(self) -> int:
        return len(self.token_ids) // WIDTH

    @property
    def nbytes(self) -> int:
        """Roughly, and without the prompt, which a prompt's samples share."""
        routed: int = 0 if self.routed_experts is None else self.routed_experts.nbytes
        pickled = len(self.top_logprobs) + len(self.prompt_logprobs)
        return 256 + 2 * len(self.token_ids) + len(self.text) + pickled + routed
