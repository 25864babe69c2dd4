"""From the three forms of a prompt to token ids, so that a bad prompt fails alone."""

import operator
from collections.abc import Collection, Mapping, Sequence, Set
from functools import cached_property
from typing import Any

from fleet.errors import describe
from fleet.fetch import fetch
from fleet.model import Model
from fleet.rollout import MAX_PROMPT_CHARS, MAX_TOKENS, ErrorKind, Rollout

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class _TooLong(ValueError):
    pass


class PromptEncoder:
    def __init__(self, model: Model, *, trust_remote_code: bool = False) -> None:
        self._model, self._trust_remote_code = model, trust_remote_code

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer  # slow to import, and token ids do not need it

        folder = fetch(self._model, weights=False)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=self._trust_remote_code)

    def encode(self, prompt: Prompt) -> list[int] | Rollout:
        """Its token ids, or the failed rollout that stands for each of its samples."""
        is_chat = isinstance(prompt, Collection) and isinstance(_first(prompt), Mapping)
        # Loaded outside the `try`: a missing tokenizer is not this prompt's fault.
        tokenizer = self.tokenizer if is_chat or isinstance(prompt, str) else None
        try:
            return self.token_ids(_tokenize(tokenizer, prompt) if tokenizer is not None else prompt)
        except Exception as error:  # a chat template can raise anything
            too_long = isinstance(error, _TooLong)
            kind = ErrorKind.PROMPT_TOO_LONG if too_long else ErrorKind.INVALID_PROMPT
            detail = str(error) if too_long else describe(error)
            return Rollout(prompt_ids=[], error=kind, error_detail=ascii(detail)[1:-1])

    def token_ids(self, values: Any) -> list[int]:
        if isinstance(values, str | bytes | bytearray | Mapping | Set) or not hasattr(
            values, "__len__"
        ):
            raise TypeError(f"expected a list of token ids, not {type(values).__name__}")
        if len(values) > MAX_TOKENS:
            raise _TooLong(f"more than {MAX_TOKENS:,} tokens")
        ids = list(map(operator.index, values))
        if not ids:
            raise ValueError("it has no tokens")
        if min(ids) < 0 or max(ids) >= self._model.shape.vocabulary:
            raise ValueError(f"token ids must be from 0 to {self._model.shape.vocabulary - 1}")
        return ids


def _first(items: Collection[Any]) -> Any:
    """A scalar array or tensor passes for a collection, and has no items."""
    return next(iter(items), None) if getattr(items, "ndim", 1) else None


def _tokenize(tokenizer: Any, prompt: Prompt) -> Any:
    text = prompt
    if not isinstance(prompt, str):
        if not all(isinstance(m, Mapping) and "role" in m for m in prompt):
            raise ValueError("each chat message is a mapping with a 'role'")
        text = tokenizer.apply_chat_template([*prompt], add_generation_prompt=True, tokenize=False)
    if len(text) > MAX_PROMPT_CHARS:
        raise _TooLong(f"more than {MAX_PROMPT_CHARS:,} characters")
    # A chat template writes its own special tokens.
    return tokenizer(text, add_special_tokens=isinstance(prompt, str), verbose=False).input_ids
