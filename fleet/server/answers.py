"""Rollouts in the shape that each route's clients read."""

import base64
import io
import secrets
import time
from collections.abc import Mapping
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.completion import protocol as completion

from fleet import Rollout
from fleet.server.orders import Order

Json = dict[str, Any]
Choices = Mapping[int, Rollout]


class Answer:
    """To one request. A chunk of a stream holds whole choices, since only those are checked."""

    prefix = kind = chunk_kind = ""

    def __init__(self, order: Order, model: str, tokenizer: Any) -> None:
        self._order, self._tokenizer = order, tokenizer
        self._token = cache(self._name)
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if order.stream else self.kind,
            "created": int(time.time()),
            "model": model,
        }

    def of(self, choices: Choices) -> Json:
        shaped = [
            self._choice(index, rollout)
            | {"weight_versions": rollout.weight_versions, "replica": rollout.replica}
            for index, rollout in sorted(choices.items())
        ]
        return self._head | {"choices": shaped, "weight_version": _version(choices)}

    def usage(self, choices: Choices) -> Json:
        n = self._order.sampling.n
        prompts = sum(len(rollout.prompt_ids) for i, rollout in choices.items() if i % n == 0)
        sampled = sum(len(rollout.token_ids) for rollout in choices.values())
        usage = {
            "prompt_tokens": prompts,
            "completion_tokens": sampled,
            "total_tokens": prompts + sampled,
        }
        return self._head | {"choices": [], "usage": usage, "weight_version": _version(choices)}

    def _choice(self, index: int, rollout: Rollout) -> Json:
        raise NotImplementedError

    def _name(self, token: int) -> str:
        """Part of a character has no text, and would share its name with every other."""
        text = "" if self._order.tokens_as_ids else str(self._tokenizer.decode([token]))
        return text if text and "\N{REPLACEMENT CHARACTER}" not in text else f"token_id:{token}"

    def _content(self, rollout: Rollout) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            name = self._token(token)
            whole = name != f"token_id:{token}"
            return {"token": name, "logprob": logprob, "bytes": [*name.encode()] if whole else None}

        if not self._order.logprobs:
            return None
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
            for token, logprob, top in _positions(rollout)
        ]
        return {"content": content}

    def _ids(self, rollout: Rollout) -> Json:
        ids = {"token_ids": rollout.token_ids, "prompt_token_ids": rollout.prompt_ids}
        return ids if self._order.token_ids else {}


class Completion(Answer):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _choice(self, index: int, rollout: Rollout) -> Json:
        choice = completion.CompletionResponseChoice(
            index=index,
            text=rollout.text,
            logprobs=self._logprobs(rollout) if self._order.logprobs else None,
            finish_reason=rollout.finish_reason,
            routed_experts=_as_npy(rollout),
            **self._ids(rollout),
        )
        return dict(choice.model_dump())

    def _logprobs(self, rollout: Rollout) -> Any:
        tokens = list(map(self._token, rollout.token_ids))
        return completion.CompletionLogProbs(
            tokens=tokens,
            token_logprobs=rollout.logprobs,
            text_offset=list(accumulate(map(len, tokens[:-1]), initial=0)),
            top_logprobs=[
                {self._token(one): value for one, value in (top | {token: logprob}).items()}
                for token, logprob, top in _positions(rollout)
            ],
        )


class Chat(Answer):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def of(self, choices: Choices) -> Json:
        answer = super().of(choices)
        if self._order.token_ids:  # vLLM gives a chat's prompt once
            answer["prompt_token_ids"] = next(iter(choices.values())).prompt_ids
        return answer

    def _choice(self, index: int, rollout: Rollout) -> Json:
        choice: Json = chat.ChatCompletionResponseChoice(
            index=index,
            message={"role": "assistant", "content": rollout.text},
            logprobs=self._content(rollout),
            finish_reason=rollout.finish_reason,
            routed_experts=_as_npy(rollout),
            token_ids=self._ids(rollout).get("token_ids"),
        ).model_dump()
        if self._order.stream:
            choice["delta"] = choice.pop("message")
        return choice


class Generation(Answer):
    """As verifiers reads it, which is not as vLLM's own model of it has come to be."""

    prefix, kind = "generate", "generation"

    def of(self, choices: Choices) -> Json:
        prompt = next(iter(choices.values())).prompt_ids
        return super().of(choices) | {"request_id": self._head["id"], "prompt_token_ids": prompt}

    def _choice(self, index: int, rollout: Rollout) -> Json:
        choice = {
            "index": index,
            "token_ids": rollout.token_ids,
            "logprobs": self._content(rollout),
            "finish_reason": rollout.finish_reason,
        }
        if rollout.routed_experts is None:
            return choice
        rows = rollout.routed_experts[(start := self._order.routing_start) :]
        data = base64.b64encode(rows.tobytes()).decode()
        routing = {"data": data, "shape": rows.shape, "start": start, "dtype": rows.dtype.name}
        return choice | {"routed_experts": routing}


def _version(choices: Choices) -> int:
    return max(rollout.weight_versions[-1] for rollout in choices.values())


def _positions(rollout: Rollout) -> list[tuple[int, float, dict[int, float]]]:
    tops = rollout.top_logprobs or [{}] * len(rollout.token_ids)
    return list(zip(rollout.token_ids, rollout.logprobs, tops, strict=True))


def _as_npy(rollout: Rollout) -> str | None:
    """vLLM's form on OpenAI's routes."""
    if rollout.routed_experts is None:
        return None
    np.save(file := io.BytesIO(), rollout.routed_experts)
    return base64.b64encode(file.getvalue()).decode()
