"""A problem, and the forms that its prompt and its answer may take."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from fleet.config import Task
from fleet.models.messages import Message, normalize
from fleet.models.prompts import is_unfinished
from fleet.recipes.data.images import RowImage, with_images, without_images
from fleet.types import MAX_PROMPT_CHARS

FINGERPRINT_BYTES = 16
NOT_A_PROMPT = "must be text, or a list of messages that each have a role and a content"
WRITTEN_CHAT = re.compile(r"\s*\[\s*\{\s*(['\"])(role|content)\1\s*:")  # as in a CSV file
# As pandas writes a whole or a small number into a CSV file. 3.10 may be a version, so it stays.
WRITTEN_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,14})\.0|-?[1-9](\.[0-9]+)?e-[0-9]{2}")


class Problem(NamedTuple):
    prompt: str | list[Message]
    answer: Any
    """Text, unless the row holds a list or a mapping. None if it has no answer."""
    row: Mapping[str, Any]
    place: str = ""
    """Where the row is, such as a file and line."""
    ground_truth: Any = None
    """The answer exactly as the row holds it."""
    images: tuple[RowImage, ...] = ()
    """In the order of their places. Neither the prompt nor the row holds them."""

    def without_images(self) -> "Problem":
        return self._replace(prompt=without_images(self.prompt), images=()) if self.images else self

    def with_contents(self, contents: Sequence[bytes]) -> "Problem":
        """For the rewards: with its images as the model got them, also in their column."""
        if not self.images:
            return self
        images = tuple(
            one._replace(source=data) for one, data in zip(self.images, contents, strict=True)
        )
        row = dict(self.row)
        for column in filter(None, {one.column for one in images}):
            cells = [one.source for one in images if one.column]
            row[column] = cells[0] if column == "image" and len(cells) == 1 else cells
        return self._replace(row=row, images=images)


def opening(problem: Problem, settings: Task) -> str | list[Message]:
    """What the model is first given."""
    if isinstance(problem.prompt, str) and not settings.chat:
        return problem.prompt
    images = [image.given for image in problem.images]
    messages = with_images(problem.prompt, images) if images else _messages(problem.prompt)
    if settings.system and messages[0]["role"] != "system":
        return [{"role": "system", "content": settings.system}, *messages]
    return messages


def fingerprint(problem: Problem, settings: Task) -> bytes:
    """Equal for prompts that ask the same, whatever their form, spacing or the reply they begin."""
    messages = _messages(problem.without_images().prompt)
    asked = messages[:-1] if len(messages) > 1 and is_unfinished(messages) else messages
    ours = "system", settings.system
    texts = (m["content"] for m in asked if (m["role"], m["content"]) != ours)
    words = unicodedata.normalize("NFC", " ".join(texts)).split()
    whole = b"".join([" ".join(words).encode(), *(image.digest for image in problem.images)])
    return hashlib.blake2b(whole, digest_size=FINGERPRINT_BYTES).digest()


def fault_of(prompt: Any, images: int = 0) -> str | None:
    """What is wrong with it, to follow the name of its column."""
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        return "is empty"
    if isinstance(prompt, str) and WRITTEN_CHAT.match(prompt):
        return "holds messages written out as text. Save them as a list, in JSONL or Parquet"
    if isinstance(prompt, list) and all(isinstance(one, str) for one in prompt):
        return "holds a list of texts. Save one object for each row, with one prompt in it"
    if isinstance(prompt, dict) and str(next(iter(prompt), "")).isdigit():
        return 'holds a whole column, as pandas writes by default. Save it with orient="records"'
    if not isinstance(prompt, str | list):
        return NOT_A_PROMPT
    try:
        if images:
            with_images(prompt, range(images))
            prompt = without_images(prompt)
        texts = [m["role"] + m["content"] for m in _messages(prompt)]
    except ValueError as error:
        return f"is no valid chat: {error}"
    if sum(map(len, texts)) > MAX_PROMPT_CHARS:
        return f"has more than {MAX_PROMPT_CHARS:,} characters"
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        return "holds half of a surrogate pair"
    return None


def _messages(prompt: str | list[Message]) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return list(map(normalize, prompt))


def as_text(answer: Any) -> Any:
    """7, 7.0 and "7" are one answer, whichever a format makes of it."""
    if isinstance(answer, float):
        return f"{Decimal(repr(answer)).normalize():f}" if math.isfinite(answer) else None
    if answer is None or isinstance(answer, list | dict):
        return answer
    if WRITTEN_FLOAT.fullmatch(str(answer).strip()):
        return as_text(float(answer))
    return str(answer).strip() or None
