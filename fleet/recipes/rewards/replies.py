"""The parts of a reply: its thinking, and the final answer in each form that recipes ask for."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from fleet.models.prompts import Template
from fleet.types import Rollout

THINKING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<reasoning>": "</reasoning>",
    "[THINK]": "[/THINK]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    "<|channel>thought": "<channel|>",  # Gemma
    "<|channel|>analysis": "<|channel|>final<|message|>",  # gpt-oss
}
MARKERS = (*THINKING, *THINKING.values(), "<answer>", "</answer>")
BOUNDARY = re.compile(f"({'|'.join(map(re.escape, [*THINKING, *THINKING.values()]))})")
MARK = re.compile(r"<answer>|(?<!#)####(?!#)|\\(?:boxed|fbox)\b")
OPEN_ANSWER = re.compile(r"(<answer>|####|\\boxed\{)\s*\Z")
# Markdown's fourth level: words with text under them, or a number and a title without another.
WORDS = re.compile(r"[ *]*(?!(the )?(final )?answer\b[^\n]*\d)[^\W\d]{2}", re.IGNORECASE)
HEADING = re.compile(
    rf"({WORDS.pattern}[^\n]*|[ *]*\d+[.)] [ *]*[^\W\d]{{2}}[^\n\d]*(?<![.!]))\n\s*\S",
    re.IGNORECASE,
)
AND = re.compile(r"(?:[\s$,]|\\[()]|\band\b|\bor\b)+")
MAX_MARKS = 64  # only the last are looked at, so that a reply of nothing but marks is quick


def without_thinking(reply: str) -> str:
    """Thinking that is never closed runs to the end. If it is only closed, the prompt opened it."""
    first, *rest = BOUNDARY.split(reply)
    kept, thinking = [first], False
    for marker, text in zip(rest[::2], rest[1::2], strict=True):
        if marker not in THINKING and not thinking:
            kept.clear()
        if not (thinking := marker in THINKING):
            kept.append(text)
    return "\n".join(kept).strip()


class Replies:
    """Decodes a turn for the built-in rewards.

    A rollout's own text lacks markers that are special tokens, and any that the prompt left open.
    """

    def __init__(self, template: Template) -> None:
        self._template, added = template, template.tokenizer.added_tokens_decoder
        self._hidden = {
            index
            for index, token in added.items()
            if token.special and not any(token.content in marker for marker in MARKERS)
        }

    def of(self, turn: Rollout) -> str:
        decode = self._template.tokenizer.decode
        written = decode([token for token in turn.token_ids if token not in self._hidden])
        return self._left_open(decode(turn.prompt_ids)) + str(written)

    def _left_open(self, prompt: str) -> str:
        if (begun := self._template.reply_begun(prompt)) is None:
            # An instruction may name a marker, so only the very end counts.
            begun = next((marker for marker in THINKING if prompt.rstrip().endswith(marker)), "")
        if (markers := BOUNDARY.findall(begun)) and markers[-1] in THINKING:
            return str(markers[-1])
        return answer[0] if (answer := OPEN_ANSWER.search(prompt[-100:])) else ""


class Answer(NamedTuple):
    text: str
    start: int
    end: int
    is_box: bool = False
    runs_on: bool = False
    """Whether nothing marks its end, so that a sentence may follow its value."""


def final_answer(reply: str) -> Answer | None:
    """The last answer that the reply marks. Boxes in a row are the parts of one answer."""
    marked = _marked(reply)
    if (last := next(marked, None)) is None:
        return None
    if last.runs_on and WORDS.match(last.text):  # it may be a closing heading
        last = next(marked, last)
    parts = [last.text]
    for before in marked:
        joint = AND.fullmatch(reply, before.end, last.start)
        if not (last.is_box and before.is_box and joint and re.search(",|and|or", joint[0])):
            break
        parts.insert(0, (last := before).text)
    return last._replace(text=", ".join(parts))


def _marked(reply: str) -> Iterator[Answer]:
    """The marked answers, last first. One inside another begins later, and so is preferred."""
    for mark in reversed([*MARK.finditer(reply)][-MAX_MARKS:]):
        rest = reply[mark.end() :]
        if mark[0] == "<answer>":
            found = Answer(rest.partition("</answer>")[0].strip(), *mark.span())
        elif mark[0] == "####":
            line = rest.lstrip().partition("\n")[0].partition("</answer>")[0]
            text = "" if HEADING.match(rest) else line.strip().removesuffix("####").strip()
            found = Answer(text, *mark.span(), runs_on=True)
        else:
            text, length = _argument(rest)
            found = Answer(text.strip(), mark.start(), mark.end() + length, is_box=True)
        if found.text:
            yield found


def _argument(text: str) -> tuple[str, int]:
    """A LaTeX command's argument, and where it ends. Empty if its brace is never closed."""
    if bare := re.match(r" +([^\s{$]+)", text):
        return bare[1], bare.end()
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", text) if text.lstrip().startswith("{") else ():
        if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
            return text[: brace.start()].lstrip()[1:], brace.end()
    return "", 0
