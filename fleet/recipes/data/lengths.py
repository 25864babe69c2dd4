"""How many tokens each prompt has, and what becomes of those that leave the reply no room."""

import io
import logging
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from fleet.config import Task
from fleet.errors import ConfigError, describe
from fleet.models.messages import Message
from fleet.models.prompts import PromptEncoder, is_unfinished
from fleet.recipes.data.images import with_images
from fleet.recipes.data.problems import Problem, opening
from fleet.recipes.data.store import Subset
from fleet.types import ErrorKind, Rollout

HUGE = np.iinfo(np.int32).max
"""The length of a prompt that is too long to be worth tokenizing."""
EXACT_SIZES = 64
"""Of images. Measuring one runs the processor, so any further size is rounded."""
NO_TEMPLATE = " For a model without a chat template, set task.chat=false."

logger = logging.getLogger(__name__)


class Ruler:
    def __init__(
        self,
        settings: Task,
        encoder: PromptEncoder,
        with_tools: Callable[[Any], list[int]] | None = None,
    ) -> None:
        self._settings, self._encoder = settings, encoder
        self._encode = with_tools or encoder.encode
        self._overheads: dict[tuple[str, ...], int] = {}
        """By a prompt's roles, no less than the tokens that the template adds."""
        self._image_tokens: dict[tuple[int, int], int] = {}
        self.pictured: Problem | None = None
        """The first of those with the most images."""

    def length(self, problem: Problem, short: int) -> int:
        """With images it may be a few tokens off, since they are counted apart from the text."""
        if not problem.images:
            return self._of_text(problem, short)
        if self.pictured is None or len(problem.images) > len(self.pictured.images):
            self.pictured = problem
            self._count(problem.place, opening(problem, self._settings))  # it raises if it cannot
        added = sum(self._of_image(problem.place, image.size) for image in problem.images)
        return min(HUGE, added + self._of_text(problem.without_images(), short - added))

    def _of_image(self, place: str, size: tuple[int, int]) -> int:
        if size not in self._image_tokens and len(self._image_tokens) >= EXACT_SIZES:
            size = _rounded(size[0]), _rounded(size[1])
        if size not in self._image_tokens:
            Image.new("1", size).save(file := io.BytesIO(), "PNG")
            chats = with_images("?", [file.getvalue()]), [{"role": "user", "content": "?"}]
            shown, plain = (self._count(place, chat) for chat in chats)
            self._image_tokens[size] = shown - plain
        return self._image_tokens[size]

    def _of_text(self, problem: Problem, short: int) -> int:
        """Exact if it is above `short`, and otherwise no less than exact.

        A token is at least a byte, so a prompt with few enough bytes need not be encoded.
        """
        prompt = opening(problem, self._settings)
        if not (isinstance(prompt, str) or self._is_usual(prompt)):
            return self._count(problem.place, prompt)
        roles = () if isinstance(prompt, str) else tuple(message["role"] for message in prompt)
        overhead = self._overheads.get(roles, HUGE)
        if (most := overhead + len(str(prompt).encode())) <= short:
            return most
        length = self._count(problem.place, prompt)
        self._overheads[roles] = min(length, overhead)
        return length

    def _is_usual(self, chat: list[Message]) -> bool:
        """Whether the template adds as much to it as to others with the same roles."""
        calls_tools = any("tool_calls" in message for message in chat)
        return not (calls_tools or is_unfinished(chat) or self._encoder.template.applied_in(chat))

    def _count(self, place: str, prompt: str | list[Message]) -> int:
        try:
            ids = self._encode(prompt)
        except Exception as error:  # a chat template can raise anything
            if _is_huge(self._encoder.encode(prompt)):
                return HUGE
            raise ConfigError(f"{place}: cannot encode it: {describe(error)}") from None
        if not isinstance(ids, Rollout):
            return len(ids)
        if _is_huge(ids):
            return HUGE
        hint = "" if self._encoder.tokenizer.chat_template else NO_TEMPLATE
        raise ConfigError(f"{place}: cannot encode it: {ids.error_detail}.{hint}")


def _rounded(side: int) -> int:
    """To four significant bits, which moves it by 6% at most."""
    step = 1 << max(0, side.bit_length() - 4)
    return round(side / step) * step


def _is_huge(encoded: list[int] | Rollout) -> bool:
    return isinstance(encoded, Rollout) and encoded.error == ErrorKind.PROMPT_TOO_LONG


class Room(NamedTuple):
    """What a prompt and its reply share."""

    context: int
    max_tokens: int
    max_prompt_tokens: int | None
    resumed: bool
    generated: bool

    @property
    def longest(self) -> int:
        """The most tokens that a prompt may have."""
        reply = 1 if self.resumed else max(1, min(self.max_tokens, self.context // 16))
        return self.context - reply


def fit(
    trained: Sequence[Problem], held_out: Sequence[Problem], ruler: Ruler, room: Room
) -> tuple[Sequence[Problem], Sequence[Problem]]:
    """Those of each within `max_prompt_tokens`, all of which must leave the reply room.

    The context decides nothing that is kept, since a resume may change it.
    """
    limit, roomy = room.max_prompt_tokens or HUGE, room.context - room.max_tokens
    short = min(limit, room.longest, roomy if roomy > 0 else HUGE)  # no exact length matters below
    lengths = np.fromiter((ruler.length(one, short) for one in chain(trained, held_out)), np.int32)
    fits = lengths <= limit
    if (refused := np.flatnonzero(fits & (lengths > room.longest))).size:
        first = refused.item(0)
        problem = trained[first] if first < len(trained) else held_out[first - len(trained)]
        raise ConfigError(f"{problem.place}: {_refusal(lengths.item(first), refused.size, room)}")
    kept, held = map(np.flatnonzero, np.split(fits, [len(trained)]))
    if not kept.size or (held_out and not held.size):
        raise ConfigError(
            f"task.max_prompt_tokens: every {'held-out' if kept.size else 'training'} prompt has "
            f"more than {limit:,} tokens, so none is left"
        )
    if over := np.count_nonzero(~fits):
        message = "leaving out %d row(s), %d of them held out, whose prompts exceed %d tokens"
        logger.info(message, over, len(held_out) - held.size, limit)
    if cramped := np.count_nonzero(fits & (lengths > roomy)):
        message = "%d row(s) leave less than train.max_tokens=%d within engine.max_model_len=%d"
        logger.info(message, cramped, room.max_tokens, room.context)
    return Subset(trained, kept), Subset(held_out, held)


def _refusal(length: int, count: int, room: Room) -> str:
    size = "its prompt leaves" if length == HUGE else f"its {length:,} tokens leave"
    left = f"the reply only {room.context - length:,}" if length < room.context else "no room"
    remedy = "raise engine.max_model_len"
    if not (room.resumed or room.generated):  # neither can take up the key
        remedy = f"set task.max_prompt_tokens={room.longest} to leave them out, or {remedy}"
    return (
        f"{size} {left} within engine.max_model_len={room.context:,}. "
        f"{count:,} row(s) have more than {room.longest:,} tokens: {remedy}"
    )
