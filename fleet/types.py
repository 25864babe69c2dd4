"""What a trainer asks for, what it gets back, and what the fleet reports about itself."""

import json
import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_SAMPLES = 4096
MAX_ROLLOUTS = 1 << 20
MAX_TOKENS = 1 << 22
MAX_PROMPT_CHARS = 1 << 24
MAX_STOPS, MAX_STOP_LENGTH = 256, 1024  # an engine searches for each after every token
MAX_LABEL_CHARS = 1024
MAX_HELD_STOPS = 100  # under min_tokens, 128 with the model's own would end a V2 model runner
MAX_BIASES = 1024  # as in vLLM's V2 model runner
MAX_CONSTRAINT_CHARS = 1 << 20
MAX_CONSTRAINT_DEPTH = 128  # what pickle cannot take would fail all that travels with it
KEPT_ACTIVATIONS = 1 << 24
"""Tokens x layers x width, or about 1 GiB. A trainer recomputes the layers of a larger pass."""
LOGIT_ROWS = 512
"""How many tokens' logits a trainer holds at once."""
MAX_TOP_LOGPROBS = 20  # vLLM's default limit
_INTEGERS = {
    "n": (1, MAX_SAMPLES),
    "max_tokens": (1, MAX_TOKENS),
    "top_k": (0, 2**31 - 1),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
    "min_tokens": (0, MAX_TOKENS),
}
_REALS = {
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
_CONSTRAINTS: dict[str, Any] = {
    "json": dict | str,
    "json_object": bool,
    "regex": str,
    "choice": list,
    "grammar": str,
    "structural_tag": str,
}
PIECE = "piece"
"""The finish_reason of a rollout's newest tokens, which no check has vouched for yet."""


class ErrorKind(StrEnum):
    """Why a rollout must not be trained on. Later releases may add kinds."""

    NON_FINITE = "non_finite"
    PROMPT_TOO_LONG = "prompt_too_long"
    INVALID_PROMPT = "invalid_prompt"
    TIMEOUT = "timeout"
    REPLICA_LOST = "replica_lost"
    WRONG_VERSION = "wrong_version"
    ENGINE_ERROR = "engine_error"
    CRASHED_ENGINE = "crashed_engine"


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to sample. The checkpoint's own generation defaults never apply."""

    n: int = 1
    """Samples per prompt."""
    max_tokens: int = 256
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    seed: int | None = None
    """Fixes the call: the same prompts then draw the same samples."""
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    top_logprobs: int = 0
    """How many of the likeliest tokens to report at each position."""
    prompt_logprobs: int | None = None
    """Whether to score the prompt, and with how many of the likeliest tokens at each position."""
    min_tokens: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    structured_outputs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """One constraint, in vLLM's form, such as {"json": schema}."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        def require(name: str, holds: bool, expected: str) -> None:
            if not holds:
                given = getattr(self, name)
                raise ValueError(f"Sampling.{name} must be {expected}, not {given!r:.100}")

        for name, (low, high) in _INTEGERS.items():
            holds = isinstance(value := getattr(self, name), Integral) and low <= int(value) <= high
            require(name, holds, f"an integer from {low} to {high:,}")
        # vLLM refuses more than 2, and silently samples at 0.01 when asked for less.
        holds = isinstance(value := self.temperature, Real) and (value == 0 or 0.01 <= value <= 2)
        require("temperature", holds, "0, or from 0.01 to 2")
        require("top_p", isinstance(self.top_p, Real) and 0 < self.top_p <= 1, "in (0, 1]")
        holds = (count := self.prompt_logprobs) is None or isinstance(count, Integral)
        holds = holds and 0 <= (count or 0) <= MAX_TOP_LOGPROBS
        require("prompt_logprobs", holds, f"an integer from 0 to {MAX_TOP_LOGPROBS}")
        require("seed", isinstance(self.seed, Integral | None), "an integer")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        texts = f"up to {MAX_STOPS} Unicode strings of 1 to {MAX_STOP_LENGTH:,} characters"
        require("stop", _is_list(stop, MAX_STOPS, _is_text), texts)
        holds = _is_list(ids := self.stop_token_ids, MAX_STOP_LENGTH, _is_token)
        require("stop_token_ids", holds, f"up to {MAX_STOP_LENGTH:,} token ids")
        require("min_tokens", self.min_tokens <= self.max_tokens, "at most max_tokens")
        holds = not self.min_tokens or len(ids) <= MAX_HELD_STOPS
        require("stop_token_ids", holds, f"up to {MAX_HELD_STOPS} token ids, with min_tokens")
        for name, (least, most) in _REALS.items():
            holds = isinstance(value := getattr(self, name), Real) and least <= float(value) <= most
            require(name, holds, f"from {least} to {most}")
        biases = self.logit_bias
        holds = isinstance(biases, Mapping) and _is_list(biases.items(), MAX_BIASES, _is_bias)
        require("logit_bias", holds, f"up to {MAX_BIASES:,} token ids, each with -100 to 100")
        size = f"up to {MAX_CONSTRAINT_CHARS:,} characters and {MAX_CONSTRAINT_DEPTH} levels"
        one = f"one of {', '.join(_CONSTRAINTS)}, in {size}"
        require("structured_outputs", _is_constraint(self.structured_outputs), one)
        object.__setattr__(self, "logit_bias", {int(t): float(v) for t, v in biases.items()})
        object.__setattr__(self, "structured_outputs", dict(self.structured_outputs))
        object.__setattr__(self, "stop", tuple(stop))
        object.__setattr__(self, "stop_token_ids", tuple(map(operator.index, ids)))


def _is_list(value: object, longest: int, is_item: Callable[[Any], object]) -> bool:
    if not isinstance(value, Collection) or isinstance(value, Mapping):
        return False
    return len(value) <= longest and all(map(is_item, value))


def _is_text(text: object) -> object:
    """A lone surrogate cannot be sent to an engine."""
    return isinstance(text, str) and re.fullmatch(f"[^\ud800-\udfff]{{1,{MAX_STOP_LENGTH}}}", text)


def _is_token(value: Any) -> bool:
    return hasattr(value, "__index__") and 0 <= value < 2**31


def _is_bias(pair: tuple[Any, Any]) -> bool:
    return _is_token(pair[0]) and isinstance(pair[1], Real) and abs(float(pair[1])) <= 100


def _is_constraint(given: object) -> bool:
    if not (isinstance(given, Mapping) and len(given) <= 1):
        return False
    try:
        text = json.dumps(dict(given), ensure_ascii=False).encode().decode()
    except (TypeError, ValueError, RecursionError):
        return False
    fits = (isinstance(value, _CONSTRAINTS.get(kind, ())) for kind, value in given.items())
    is_typed = all(fits) and all(isinstance(one, str) for one in given.get("choice", ()))
    return is_typed and len(text) <= MAX_CONSTRAINT_CHARS and _depth(given) <= MAX_CONSTRAINT_DEPTH


def _depth(constraint: Mapping[str, Any]) -> int:
    level, depth = [*constraint.values()], 0
    while level := [one for one in level if isinstance(one, dict | list | tuple)]:
        level = [item for one in level for item in (one.values() if isinstance(one, dict) else one)]
        depth += 1
    return depth


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """One sample of one prompt. Train on it only if `error` is None."""

    id: str = field(default="", compare=False)
    """Unique in its run, also across resumes. Its stored row and its reward carry it too."""
    prompt_ids: list[int]
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Per token, under the distribution that was sampled: after temperature, top-k and top-p."""
    text: str = ""
    finish_reason: str | None = None
    weight_versions: list[int] = field(default_factory=list)
    """Per token, the version of the weights that sampled it."""
    replica: str | None = None
    """None if the request never reached one."""
    error: ErrorKind | None = None
    error_detail: str | None = None
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """Per token, if they were asked for: the likeliest ones that could have been sampled."""
    prompt_logprobs: list[dict[int, float]] = field(default_factory=list)
    """If asked for, per token of the prompt but the first: its raw logprob, then the likeliest."""
    routed_experts: "NDArray[Any] | None" = field(default=None, compare=False)
    """[position, layer, choice], for the prompt and every sampled token but the last."""
    images: tuple[bytes, ...] = field(default=(), repr=False)
    """The prompt's, each as the contents of an image file. `prompt_ids` has their placeholders."""


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The answer to one `generate` call."""

    rollouts: list[Rollout]
    """Prompt-major, and always `len(prompts) * n` long."""


@dataclass(frozen=True)
class Reward:
    """What a rollout earned, with whatever else `log_rewards` should store about it."""

    value: float | None
    """None if it earned nothing, as when the rollout itself failed."""
    _: KW_ONLY
    parts: Mapping[str, float] = field(default_factory=dict)
    advantage: float | None = None
    """None if it was not trained on."""
    error: str | None = None
    """Why its reward failed."""
    earlier_turns: Sequence[str] = ()
    """If the rollout ends an episode, the ids of the turns before it."""


class Scores(list[list[float]]):
    """The answer to one `score` call."""

    weight_version: int
    """The one version that scored every sequence."""


class ReplicaState(StrEnum):
    """Later releases may add states."""

    STARTING = "starting"
    STALE = "stale"
    RELOADING = "reloading"
    SERVING = "serving"
    ASLEEP = "asleep"
    QUARANTINED = "quarantined"
    DRAINING = "draining"
    FAILED = "failed"
    REMOVED = "removed"


@dataclass(frozen=True, kw_only=True)
class DeferralStatus:
    """Whether Kimi K3's tail finalizes the experts' output, and why."""

    on: bool
    reason: str

    def __str__(self) -> str:
        return f"{'on' if self.on else 'off'} ({self.reason})"


@dataclass(frozen=True, kw_only=True)
class KernelStatus:
    """What computes a replica's experts. The counts include the cold start."""

    method: str
    experts: str
    builds: int
    """The most in any rank and layer."""
    conversions: int
    """The fewest in any rank and layer."""
    deferral: DeferralStatus | None = None
    """On only if it is on in every rank and layer. None for a model without K3's tail."""


@dataclass(frozen=True, kw_only=True)
class Load:
    """How busy a replica's engine is."""

    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    """Since the engine started."""
    kv_usage: float = 0.0
    """The share of its KV cache that requests hold."""
    kv_tokens: int = 0
    """How many tokens that cache has room for."""


@dataclass(frozen=True, kw_only=True)
class ReplicaStatus:
    name: str
    pool: str
    profile: str
    state: ReplicaState = ReplicaState.STARTING
    version: int | None = None
    """The version that it holds. None while that is in doubt."""
    pid: int | None = None
    """Of the replica's actor, on its node."""
    node: str | None = None
    kernel: KernelStatus | None = None
    """None for a model without experts."""
    max_model_len: int | None = None
    """None until it has started once."""
    restarts: int = 0
    reason: str | None = None
    """Why it is out of service."""
    frozen: bool = False
    """Whether its pool has a model of its own, which stays at version 0."""
    load: Load | None = field(default=None, compare=False)
    """At its last heartbeat, if it has had one."""


@dataclass(frozen=True, kw_only=True)
class Status:
    version: int
    step: int
    """The step in progress."""
    replicas: list[ReplicaStatus]
    halted: str | None = None
    """Why the fleet does no more work."""
    calls: int = 0
    """How many calls of any client are generating, scoring or scaling."""
    queued: int = field(default=0, compare=False)
    """The policy's requests that wait for a replica. Of a large call, only some wait at a time."""

    def max_model_len(self, pool: str | None = None) -> int:
        """The longest sequence that every replica of a pool, or else of the policy, takes."""
        chosen = (r for r in self.replicas if r.pool == pool or (pool is None and not r.frozen))
        lengths = (replica.max_model_len for replica in chosen)
        return min(filter(None, lengths), default=0)


@dataclass(frozen=True, kw_only=True)
class PublishReport:
    version: int
    step: int
    """The step that this publish ended. The first of a resumed run begins it instead."""
    replicas: list[str]
    """Those that now serve the version."""
    bytes: int
    """The most that was sent to one node."""
    transport: str
    seconds: dict[str, float]
    """By stage: stage, drain, load, verify."""
    rank_bytes: dict[str, int] = field(default_factory=dict)
    """The most that one rank of the trainer `read` and `sent`, and one of an engine `loaded`."""
    whole: list[str] = field(default_factory=list)
    """Patterns for the tensors that could not go from shard to shard."""
    unstored: int = 0
    """The step's sound rollouts that were not stored, since the disk was nearly full."""
    warnings: list[str] = field(default_factory=list)
    """The signs of trouble in training that began with this step."""
