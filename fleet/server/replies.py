"""Formats a query's rollouts: the frame that every protocol shares, and OpenAI's two replies."""

import base64
import io
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
from vllm.entrypoints.openai.chat_completion import protocol as chat
from vllm.entrypoints.openai.completion import protocol as completion

from fleet import Rollout
from fleet.models.responses import Response
from fleet.server.chat import Chats, Conversation
from fleet.server.protocol import Json, Query
from fleet.server.text import Detokenizer, Sent
from fleet.types import PIECE

Choices = Mapping[int, Rollout]

FOR_EACH_TOKEN = "token_ids", "logprobs", "weight_versions", "top_logprobs"


@dataclass
class Streamed:
    """How much of a choice has been sent."""

    detokenizer: Detokenizer
    text: Sent
    tokens: int = 0
    offset: int = 0
    """The length of its tokens' names."""


class Reply:
    """Formats a query's rollouts, whole or as the events of a stream."""

    prefix = kind = chunk_kind = ""

    def __init__(self, query: Query, model: str, tokenizer: Any) -> None:
        self._query, self._tokenizer, self.prompts = query, tokenizer, query.prompts
        self._streams: dict[int, Streamed] = {}
        self._token = cache(self._name)
        self._head = {
            "id": f"{self.prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_kind if query.stream else self.kind,
            "created": int(time.time()),
            "model": model,
        }

    def of(self, choices: Choices) -> Json:
        shaped = [
            self._choice(index, rollout)
            | {"rollout_id": rollout.id or None, "replica": rollout.replica}
            | {"weight_versions": rollout.weight_versions}
            for index, rollout in sorted(choices.items())
        ]
        return self._head | {"choices": shaped, "weight_version": _version(choices)}

    def event(self, index: int, rollout: Rollout) -> Json:
        """Of a piece, or of what the pieces left of the whole rollout."""
        if index not in self._streams:
            self._streams[index] = self._begin_stream(rollout.prompt_ids)
        stream = self._streams[index]
        if rollout.finish_reason == PIECE:
            text = stream.text.add(stream.detokenizer.add(rollout.token_ids))
            new = replace(rollout, text=text, finish_reason=None)
        else:
            lists = {name: getattr(rollout, name)[stream.tokens :] for name in FOR_EACH_TOKEN}
            new = replace(rollout, text=stream.text.rest(rollout.text), **lists)
        event = self._event(index, new, rollout)
        stream.tokens += len(new.token_ids)
        return event

    def usage(self, choices: Choices) -> Json:
        n = self._query.sampling.n
        prompts = sum(len(rollout.prompt_ids) for i, rollout in choices.items() if i % n == 0)
        sampled = sum(len(rollout.token_ids) for rollout in choices.values())
        usage = {"prompt_tokens": prompts, "completion_tokens": sampled}
        usage["total_tokens"] = prompts + sampled
        return self._head | {"choices": [], "usage": usage, "weight_version": _version(choices)}

    def _begin_stream(self, prompt_ids: list[int], **options: bool) -> Streamed:
        sampling = self._query.sampling
        options = {"skip_special_tokens": sampling.skip_special_tokens} | options
        decode = partial(self._tokenizer.decode, **options)
        return Streamed(Detokenizer(decode, prompt_ids, sampling.stop), Sent())

    def _event(self, index: int, new: Rollout, whole: Rollout) -> Json:
        return self.of({index: new})

    def _is_first(self, index: int) -> bool:
        """Whether nothing of this choice has been sent, and so its prompt has not."""
        return not (index in self._streams and self._streams[index].tokens)

    def _choice(self, index: int, rollout: Rollout) -> Json:
        raise NotImplementedError

    def _name(self, token: int) -> str:
        """A token that is part of a character is named by its id, since it has no text."""
        text = "" if self._query.tokens_as_ids else str(self._tokenizer.decode([token]))
        return text if text and "\N{REPLACEMENT CHARACTER}" not in text else f"token_id:{token}"

    def _prompt_logprobs(self, rollout: Rollout) -> Json:
        """Nothing predicts the first token."""

        def entries(at: dict[int, float]) -> dict[int, Json]:
            return {one: {"logprob": at[one], "decoded_token": self._token(one)} for one in at}

        if self._query.sampling.prompt_logprobs is None:
            return {}
        return {"prompt_logprobs": [None, *map(entries, rollout.prompt_logprobs)]}

    def _content(self, rollout: Rollout) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            name = self._token(token)
            whole = name != f"token_id:{token}"
            return {"token": name, "logprob": logprob, "bytes": [*name.encode()] if whole else None}

        if not self._query.logprobs:
            return None
        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
            for token, logprob, top in _positions(rollout)
        ]
        return {"content": content}


def _version(choices: Choices) -> int:
    return max(rollout.weight_versions[-1] for rollout in choices.values())


def _positions(rollout: Rollout) -> list[tuple[int, float, dict[int, float]]]:
    tops = rollout.top_logprobs or [{}] * len(rollout.token_ids)
    return list(zip(rollout.token_ids, rollout.logprobs, tops, strict=True))


class CompletionReply(Reply):
    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def of(self, choices: Choices) -> Json:
        return super().of(self._shown(choices))

    def usage(self, choices: Choices) -> Json:
        return super().usage(self._shown(choices))

    def _shown(self, choices: Choices) -> Choices:
        if not self._query.only_echo:
            return choices
        nothing: Json = {"token_ids": [], "logprobs": [], "top_logprobs": [], "text": ""}
        return {i: replace(one, **nothing, finish_reason="length") for i, one in choices.items()}

    def _choice(self, index: int, rollout: Rollout) -> Json:
        ids: Json = {"token_ids": rollout.token_ids, "prompt_token_ids": None}
        if self._is_first(index):
            ids["prompt_token_ids"] = rollout.prompt_ids
        choice = completion.CompletionResponseChoice(
            index=index,
            text=self._echoed(index) + rollout.text,
            logprobs=self._logprobs(index, rollout) if self._query.logprobs else None,
            finish_reason=rollout.finish_reason,
            routed_experts=_as_npy(rollout),
            **(ids if self._query.token_ids else {}),
        )
        return dict(choice.model_dump()) | self._prompt_logprobs(rollout)

    def _echoed(self, index: int) -> str:
        prompt = self.prompts[index // self._query.sampling.n] if self._query.echo else ""
        return prompt if isinstance(prompt, str) else str(self._tokenizer.decode(prompt))

    def _logprobs(self, index: int, rollout: Rollout) -> Any:
        ids, stream = rollout.token_ids, self._streams.get(index)
        tops: list[Any] = [top | {token: logprob} for token, logprob, top in _positions(rollout)]
        if self._query.echo:
            ids, tops = rollout.prompt_ids + ids, [None, *rollout.prompt_logprobs, *tops]
        tokens = list(map(self._token, ids))
        *offsets, end = accumulate(map(len, tokens), initial=stream.offset if stream else 0)
        if stream:
            stream.offset = end
        return completion.CompletionLogProbs(
            tokens=tokens,
            token_logprobs=[top and top[token] for token, top in zip(ids, tops, strict=True)],
            text_offset=offsets,
            top_logprobs=[top and {self._token(one): top[one] for one in top} for top in tops],
        )


class ChatReply(Reply):
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, query: Query, model: str, tokenizer: Any, chats: Chats) -> None:
        super().__init__(query, model, tokenizer)
        assert query.chat
        self._conversation = Conversation(query.chat, chats)
        self.prompts = [self._conversation.prompt()]
        self._following: dict[int, tuple[Callable[[str], Response], Sent, Sent]] = {}

    def of(self, choices: Choices) -> Json:
        index, first = next(iter(choices.items()))
        reply = super().of(choices) | self._prompt_logprobs(first)
        if self._query.token_ids and self._is_first(index):  # vLLM gives a chat's prompt once
            reply["prompt_token_ids"] = first.prompt_ids
        for choice in () if self._query.stream else reply["choices"]:
            _end(choice, "message", self._answer(choices[choice["index"]]))
        return reply

    def _begin_stream(self, prompt_ids: list[int], **options: bool) -> Streamed:
        if self._conversation.is_parsed:  # delimiters may be special tokens
            options["skip_special_tokens"] = False
        return super()._begin_stream(prompt_ids, **options)

    def _event(self, index: int, new: Rollout, whole: Rollout) -> Json:
        answer = None if whole.finish_reason == PIECE else self._answer(whole)
        delta: Json = {"content": new.text}
        if self._conversation.is_only_calls:
            delta = {"content": answer and answer["content"]}
        elif self._conversation.is_parsed:
            delta = self._parsed(index, new, answer)
        if answer and (calls := answer.get("tool_calls")):
            delta["tool_calls"] = [{"index": place, **call} for place, call in enumerate(calls)]
        if self._is_first(index):
            delta["role"] = "assistant"
        _end((event := self.of({index: new}))["choices"][0], "delta", delta)
        return event

    def _parsed(self, index: int, new: Rollout, answer: Json | None) -> Json:
        if index not in self._following:
            follow = self._conversation.follow(new.prompt_ids)
            self._following[index] = follow, Sent(stripped=True), Sent(stripped=True)
        follow, content, reasoning = self._following[index]
        if answer is None:
            found = follow(new.text)
            said, thought = content.add(found.content), reasoning.add(found.reasoning)
        else:
            said = content.rest(answer["content"] or "")
            thought = reasoning.rest(answer.get("reasoning", ""))
        delta = {"content": said, "reasoning": thought, "reasoning_content": thought}
        return {name: value for name, value in delta.items() if value}

    def _answer(self, rollout: Rollout) -> Json:
        sampling = self._query.sampling
        cut_at = () if sampling.include_stop_str_in_output else sampling.stop
        return self._conversation.answer(rollout, cut_at)

    def _choice(self, index: int, rollout: Rollout) -> Json:
        choice: Json = chat.ChatCompletionResponseChoice(
            index=index,
            message={"role": "assistant"},
            logprobs=self._content(rollout),
            finish_reason=rollout.finish_reason,
            routed_experts=_as_npy(rollout),
            token_ids=rollout.token_ids if self._query.token_ids else None,
        ).model_dump()
        return choice


def _end(choice: Json, key: str, message: Json) -> None:
    """Give a chat's choice its `message` or its `delta`."""
    blank = choice.pop("message")
    choice[key] = blank | message if key == "message" else message
    if message.get("tool_calls") and choice["finish_reason"] == "stop":
        choice["finish_reason"] = "tool_calls"


def _as_npy(rollout: Rollout) -> str | None:
    """The routed experts, encoded as vLLM does on these routes."""
    if rollout.routed_experts is None:
        return None
    np.save(file := io.BytesIO(), rollout.routed_experts)
    return base64.b64encode(file.getvalue()).decode()
