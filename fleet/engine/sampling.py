"""From a Sampling to vLLM's parameters, for a rollout that may have begun before a reload."""

from typing import Any

from vllm.sampling_params import StructuredOutputsParams

from fleet.engine.protocol import Request


def parameters(request: Request) -> dict[str, Any]:
    sampling, begun = request.sampling, request.begun.tokens
    constraint = sampling.structured_outputs
    return {
        "max_tokens": int(sampling.max_tokens) - begun,
        "min_tokens": max(0, int(sampling.min_tokens) - begun),
        "temperature": float(sampling.temperature),
        "top_p": float(sampling.top_p),
        "top_k": int(sampling.top_k),
        "min_p": float(sampling.min_p),
        "presence_penalty": float(sampling.presence_penalty),
        "frequency_penalty": float(sampling.frequency_penalty),
        "repetition_penalty": float(sampling.repetition_penalty),
        "logit_bias": dict(sampling.logit_bias) or None,
        "structured_outputs": StructuredOutputsParams(**constraint) if constraint else None,
        "seed": request.seed,
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        "ignore_eos": bool(sampling.ignore_eos),
        "include_stop_str_in_output": bool(sampling.include_stop_str_in_output),
        "skip_special_tokens": bool(sampling.skip_special_tokens),
        "logprobs": int(sampling.top_logprobs),
    }


def can_continue(request: Request) -> bool:
    """A rollout continues with its tokens in the prompt, where vLLM would not count them for these.

    A stop string across the break would take back tokens that a stream has sent.
    """
    sampling = request.sampling
    counts = sampling.structured_outputs or sampling.presence_penalty or sampling.frequency_penalty
    return not (counts or (request.in_pieces and sampling.stop))
