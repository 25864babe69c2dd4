"""vLLM's /inference/v1/generate, which takes and returns token ids, as trainers do."""

import base64
from typing import Any

from fleet import Rollout
from fleet.server.protocol import SAMPLING, ApiError, Json, Query, only, sampling_of
from fleet.server.replies import Choices, Reply

FLAGS = {"ignore_eos", "include_stop_str_in_output", "skip_special_tokens"}
UNLIKE_VLLMS = {"routed_experts", "weight_versions"}
"""An answer that only scores goes without, since prime-rl reads that with vLLM's own model."""


def parse_generate(body: Json) -> Query:
    """vLLM's own model of this body would quietly clamp values, and drop names that it lacks."""
    given = only({"token_ids", "sampling_params", "return_token_ids"}, body, stream=False)
    ids, params = given.get("token_ids"), given.get("sampling_params", {})
    if not (isinstance(ids, list) and all(type(token) is int for token in ids)):
        raise ApiError("token_ids: expected a list of integers", param="token_ids")
    if not isinstance(params, dict):
        raise ApiError("sampling_params: expected an object", param="sampling_params")
    ignored = {"detokenize", "return_token_ids"}  # the reply has only ids
    params = only(SAMPLING | ignored | {"routed_experts_prompt_start"}, params)
    start = params.get("routed_experts_prompt_start", 0)
    if type(start) is not int or not 0 <= start <= len(ids):
        raise ApiError(f"routed_experts_prompt_start: must be from 0 to {len(ids)}")
    for name in params.keys() & SAMPLING:
        if isinstance(params[name], bool) != (name in FLAGS) or params[name] == "":
            raise ApiError(f"{name}: {params[name]!r:.100} is of the wrong type", param=name)
    sampling = sampling_of(params, params.get("logprobs"))
    return Query([ids], sampling, "logprobs" in params, tokens_as_ids=True, routing_start=start)


class GenerateReply(Reply):
    """In the form that verifiers reads, from which vLLM's own response model now differs."""

    prefix, kind = "generate", "generation"

    def of(self, choices: Choices) -> Json:
        first = next(iter(choices.values()))
        prompt = {"prompt_token_ids": first.prompt_ids} | self._prompt_logprobs(first)
        reply: Json = super().of(choices) | {"request_id": self._head["id"]} | prompt
        sampling = self._query.sampling
        if sampling.prompt_logprobs is not None and sampling.max_tokens == 1:
            reply["choices"] = [
                {name: value for name, value in choice.items() if name not in UNLIKE_VLLMS}
                for choice in reply["choices"]
            ]
        return reply

    def _choice(self, index: int, rollout: Rollout) -> Json:
        choice = {
            "index": index,
            "token_ids": rollout.token_ids,
            "logprobs": self._content(rollout),
            "finish_reason": rollout.finish_reason,
        }
        if rollout.routed_experts is None:
            return choice
        return choice | {"routed_experts": self._routing(rollout.routed_experts)}

    def _routing(self, routed: Any) -> Json:
        rows = routed[(start := self._query.routing_start) :]
        data = base64.b64encode(rows.tobytes()).decode()
        return {"data": data, "shape": rows.shape, "start": start, "dtype": rows.dtype.name}
