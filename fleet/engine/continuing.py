"""Patches with which a rollout that continues after a reload keeps its grammar and its penalties.

It continues as a new request, with its earlier tokens at the end of the prompt. vLLM would begin
the grammar anew, and count none of those tokens for `presence_penalty` and `frequency_penalty`.
So they are also in the request's `extra_args`, where these patches find them.
"""

import inspect
from functools import cache
from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.structured_output import StructuredOutputManager

EARLIER = "fleet_earlier_tokens"


def earlier_tokens(params: SamplingParams) -> list[int]:
    return list((params.extra_args or {}).get(EARLIER, ()))


@cache
def advance_grammars() -> None:
    """In the process of the engine core."""
    create = StructuredOutputManager._create_grammar
    is_static = "self" not in inspect.signature(create).parameters  # as in 0.36

    def create_advanced(*arguments: Any) -> Any:
        grammar, request = create(*arguments), arguments[0 if is_static else 1]
        earlier = earlier_tokens(request.sampling_params)
        if earlier and not grammar.accept_tokens(request.request_id, earlier):
            raise ValueError("the grammar refuses the tokens from before the reload")
        return grammar

    patched = staticmethod(create_advanced) if is_static else create_advanced
    StructuredOutputManager._create_grammar = patched


def count_for_penalties(runner: Any) -> None:
    """In a worker."""
    if hasattr(runner.sampler, "penalties_state"):
        count_in_v2(runner.sampler.penalties_state)
    else:
        _count_in_v1(runner)


def count_in_v2(penalties: Any) -> None:
    """It counts a request's tokens whenever that enters the batch, also after a preemption."""
    add, write = penalties.add_request, penalties.apply_staged_writes
    staged: dict[int, list[int]] = {}

    def add_request(row: int, params: SamplingParams) -> Any:
        if (is_penalized := add(row, params)) and (earlier := earlier_tokens(params)):
            staged[row] = earlier
        return is_penalized

    def apply_staged_writes() -> None:
        write()
        while staged:
            row, earlier = staged.popitem()
            counts = penalties.output_bin_counts[row]
            counts += torch.tensor(earlier).bincount(minlength=len(counts)).to(counts)

    penalties.add_request, penalties.apply_staged_writes = add_request, apply_staged_writes


def _count_in_v1(runner: Any) -> None:
    penalize = runner.sampler.apply_penalties

    def apply_penalties(logits: torch.Tensor, metadata: Any, sampled: list[list[int]]) -> Any:
        if not metadata.no_penalties:
            rows = zip(runner.input_batch.req_ids, sampled, strict=True)
            sampled = [earlier_tokens(runner.requests[n].sampling_params) + new for n, new in rows]
        return penalize(logits, metadata, sampled)

    runner.sampler.apply_penalties = apply_penalties
