"""From what vLLM returns to a rollout."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from vllm import RequestOutput

from fleet.engine import canary
from fleet.engine.protocol import INTERRUPTED, Report
from fleet.inflight import InFlight
from fleet.packed import Packed
from fleet.types import PIECE, ErrorKind, Rollout, Sampling

PIECE_SECONDS = 0.05  # between two of one rollout, since each costs nearly as much as a rollout
PIECES_PER_SECOND = 100  # of all of a replica's, or a few full replicas would swamp the coordinator


def to_rollout(
    begun: Rollout, output: RequestOutput, sampling: Sampling, *, interrupted: bool = False
) -> Rollout:
    """`begun` holds the prompt, and what was sampled before any reload."""
    completion, finish_reason = output.outputs[0], output.outputs[0].finish_reason
    sampled = zip(completion.logprobs, completion.token_ids, strict=True)
    logprobs = begun.logprobs + [at[token].logprob for at, token in sampled]
    spans = completion.weight_versions or ()
    versions = [int(span.version) for span in spans for _ in range(span.start, span.end)]
    # vLLM's flag sees NaN anywhere in the logits but no infinity, hence both checks.
    first_bad = next((i for i, value in enumerate(logprobs) if not math.isfinite(value)), None)
    scored = begun.prompt_logprobs or _scored(begun.prompt_ids, output.prompt_logprobs)
    error = detail = None
    if first_bad is not None:
        error, detail = ErrorKind.NON_FINITE, f"token {first_bad} has logprob {logprobs[first_bad]}"
    elif output.metrics.is_corrupted:
        error, detail = ErrorKind.NON_FINITE, "the engine saw NaN in the logits"
    elif not all(math.isfinite(value) for at in scored for value in at.values()):
        error, detail = ErrorKind.NON_FINITE, "a logprob of the prompt is not finite"
    elif interrupted and finish_reason == "abort":
        finish_reason = INTERRUPTED
    elif finish_reason not in ("stop", "length"):
        error, detail = ErrorKind.ENGINE_ERROR, f"the engine ended it: {finish_reason}"
    return Rollout(
        prompt_ids=begun.prompt_ids,
        token_ids=[*begun.token_ids, *completion.token_ids],
        logprobs=logprobs,
        text=completion.text,
        finish_reason=finish_reason,
        weight_versions=begun.weight_versions + versions,
        error=error,
        error_detail=detail,
        top_logprobs=begun.top_logprobs + _likeliest(completion.logprobs, sampling.top_logprobs),
        # If it has no token yet, it starts over, perhaps under another version.
        prompt_logprobs=scored if logprobs else [],
        routed_experts=_continued(begun.routed_experts, completion.routed_experts),
    )


def _likeliest(positions: Sequence[Any], count: int) -> list[dict[int, float]]:
    """vLLM lists the sampled token too, and those that top-k or top-p gave no chance."""

    def top(at: Any) -> dict[int, float]:
        possible = {token: e.logprob for token, e in at.items() if math.isfinite(e.logprob)}
        return dict(sorted(possible.items(), key=lambda item: -item[1])[:count])

    return list(map(top, positions)) if count else []


def _scored(prompt_ids: list[int], positions: Sequence[Any] | None) -> list[dict[int, float]]:
    return [
        {one: at[one].logprob for one in (token, *at)}
        for token, at in zip(prompt_ids[1:], [*(positions or ())][1:], strict=False)
    ]


def _continued(before: Any, after: Any) -> Any:
    """Each position keeps the routing under which its next token was sampled."""
    if before is None or after is None:
        return after if before is None else before
    return np.concatenate([before, after[len(before) :]])


class PieceReporter:
    """Reports a request's new tokens, for as long as they are finite."""

    def __init__(self, report: Report, top_logprobs: int, streams: InFlight) -> None:
        self._report, self._top_logprobs, self._streams = report, top_logprobs, streams
        self._sent, self._due = 0, 0.0

    def take(self, output: RequestOutput, version: int) -> bool:
        """Of a cumulative output. False if the rollout has failed."""
        completion, now = output.outputs[0], time.monotonic()
        is_due = completion.finish_reason == "abort" if output.finished else now >= self._due
        if not (is_due and (tokens := list(completion.token_ids[self._sent :]))):
            return True
        positions = completion.logprobs[self._sent :]
        logprobs = [at[token].logprob for at, token in zip(positions, tokens, strict=True)]
        if output.metrics.is_corrupted or not all(map(math.isfinite, logprobs)):
            return False
        self._sent += len(tokens)
        self._due = now + max(PIECE_SECONDS, self._streams.count / PIECES_PER_SECOND)
        piece = Rollout(
            prompt_ids=[],
            token_ids=tokens,
            logprobs=logprobs,
            finish_reason=PIECE,
            weight_versions=[version] * len(tokens),
            top_logprobs=_likeliest(positions, self._top_logprobs),
        )
        self._report(Packed.of(piece))
        return True


def mend_text(rollout: Rollout, sampling: Sampling, decode: Callable[[list[int]], str]) -> Rollout:
    """For a rollout that was continued: a character or a stop string may straddle the break."""
    tokens, keeps_stop = rollout.token_ids, sampling.include_stop_str_in_output
    exempt = len(decode(tokens[: sampling.min_tokens]))  # no stop that ends within this counts

    def stops_in(count: int) -> list[int]:
        """Where each would cut the text."""
        text = decode(tokens[:count])
        found = ((text.find(s, max(0, exempt + 1 - len(s))), len(s)) for s in sampling.stop)
        return [at + length * keeps_stop for at, length in found if at >= 0]

    if rollout.error or not stops_in(len(tokens)):  # vLLM leaves a stop token out of the text
        written = tokens[:-1] if rollout.finish_reason == "stop" and not keeps_stop else tokens
        return replace(rollout, text=decode(written))
    count = bisect_left(range(len(tokens)), True, key=lambda count: bool(stops_in(count)))
    text, routed = decode(tokens[:count]), rollout.routed_experts
    return replace(
        rollout,
        token_ids=tokens[:count],
        logprobs=rollout.logprobs[:count],
        weight_versions=rollout.weight_versions[:count],
        top_logprobs=rollout.top_logprobs[:count],
        routed_experts=None if routed is None else routed[: len(rollout.prompt_ids) + count - 1],
        text=text[: min(stops_in(count))],
        finish_reason="stop",
    )


def to_sample(prompt: Mapping[str, Any], output: RequestOutput) -> canary.Sample:
    """`prompt` is as the engine took it."""
    rollout = to_rollout(Rollout(prompt_ids=prompt["prompt_token_ids"]), output, Sampling())
    positions = output.outputs[0].logprobs
    candidates = [{token: entry.logprob for token, entry in at.items()} for at in positions]
    said = rollout.prompt_ids, rollout.token_ids, candidates, rollout.weight_versions
    return canary.Sample(*said, flagged=bool(rollout.error), has_image="mm_kwargs" in prompt)
