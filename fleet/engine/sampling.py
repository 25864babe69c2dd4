"""From a Sampling to vLLM's parameters, for a rollout that may have begun before a reload."""

from typing import Any

from vllm.plugins import DEFAULT_PLUGINS_GROUP, load_plugins_by_group
from vllm.sampling_params import StructuredOutputsParams

from fleet.engine.continuing import EARLIER
from fleet.engine.protocol import Request
from fleet.packed import unpack


def parameters(request: Request) -> dict[str, Any]:
    sampling, begun = request.sampling, request.begun.tokens
    constraint = sampling.structured_outputs
    needs_earlier = begun and (
        constraint or sampling.presence_penalty or sampling.frequency_penalty
    )
    prompt_logprobs = None if begun else sampling.prompt_logprobs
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
        "prompt_logprobs": None if prompt_logprobs is None else int(prompt_logprobs),
        "extra_args": {EARLIER: unpack(request.begun.token_ids)} if needs_earlier else None,
    }


def continues_grammars(config: Any) -> bool:
    """Of an engine's VllmConfig. A reasoning parser would take earlier tokens for the prompt's.

    The patch reaches the engine core through our plugin, or through a worker in its process.
    """
    has_worker = config.parallel_config.distributed_executor_backend == "uni"
    is_patched = has_worker or "fleet" in load_plugins_by_group(DEFAULT_PLUGINS_GROUP)
    return is_patched and not config.structured_outputs_config.reasoning_parser


def can_continue(request: Request, grammars: bool) -> bool:
    """A stop string across the break would take back tokens that a stream has sent."""
    sampling = request.sampling
    is_streamed_to_a_stop = request.in_pieces and sampling.stop
    return not is_streamed_to_a_stop and (grammars or not sampling.structured_outputs)
