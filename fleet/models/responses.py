"""From the tokens of a reply to its content, reasoning and tool calls."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from fleet.models.messages import Message
from fleet.models.prompts import SLOT, TAG, Template
from fleet.models.response_templates import HERMES, KNOWN, THINKING, Fields

Schemas = Sequence[dict[str, Any]]

# transformers searches all that is left for each delimiter, so it is given a little at a time.
CHUNK_CHARS = 1 << 12
MAX_CALL_CHARS = 1 << 17  # some of its parsers of arguments take quadratic time
MAX_DEPTH = 64  # of its arguments, which are pickled
REASONING = ("thinking", "reasoning", "reasoning_content")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        """As it stands in a message's `tool_calls`."""
        return {"type": "function", "function": self._asdict()}


class Response(NamedTuple):
    content: str
    reasoning: str
    calls: list[ToolCall | None]
    """None for one that is malformed, or begun and never closed."""
    malformed: str = ""
    """The text of those."""


PROBE = ToolCall("tool_name", {"a_number": 1, "a_text": SLOT})
PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": PROBE.name,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {
                "a_number": {"type": "integer", "description": "A number."},
                "a_text": {"type": "string", "description": "A text."},
            },
            "required": [*PROBE.arguments],
        },
    },
}


def tool_exchange(results: Sequence[Message]) -> list[Message]:
    """A turn that calls each result's tool with the arguments of `PROBE`, and then the results."""
    ids = [f"call{index:05}" for index in range(len(results))]  # Mistral needs nine characters
    pairs = list(zip(ids, results, strict=True))
    calls = [PROBE._replace(name=one["name"]).as_dict() | {"id": id_} for id_, one in pairs]
    answers = (one | {"role": "tool", "tool_call_id": id_} for id_, one in pairs)
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *answers]


class ResponseParser:
    """Reads replies with the first response template that can read the chat template's own call.

    The tokenizer's is tried first. If none can, calls are taken to be JSON in <tool_call> tags.
    """

    def __init__(self, template: Template) -> None:
        self._template, self._tokenizer = template, template.tokenizer
        added = self._tokenizer.added_tokens_decoder
        self.special_tokens = {index: one.content for index, one in added.items() if one.special}
        self._format, example = next(self._fitting(), (_Format(HERMES), ""))
        self.example: str = example
        """`PROBE` as the chat template writes it. Empty if it writes no call that can be read."""

    def parse(self, prompt_ids: list[int], token_ids: list[int], tools: Schemas = ()) -> Response:
        """`tools` gives the types of arguments that are written as plain text."""
        last = self.special_tokens.get(token_ids[-1]) if token_ids else None
        if last and not self._format.closes(last):  # it only ends the turn
            token_ids = token_ids[:-1]
        written = self._tokenizer.decode(token_ids)  # delimiters may be special tokens
        return self._format.parse(self._left_open(prompt_ids) + written, tools)

    def follow(self, prompt_ids: list[int]) -> Callable[[str], Response]:
        """A function that takes each new stretch of text, and gives its content and reasoning."""
        (feed := self._format.follow())(self._left_open(prompt_ids))
        return feed

    def _left_open(self, prompt_ids: list[int]) -> str:
        begun = self._template.reply_begun(self._tokenizer.decode(prompt_ids)) or ""
        return self._format.left_open(begun)

    def _fitting(self) -> Iterator[tuple["_Format", str]]:
        exchange = tool_exchange([{"name": PROBE.name, "content": SLOT}])
        chat = [{"role": "user", "content": SLOT}, *exchange]
        try:
            text = self._template.apply(chat, tools=[PROBE_SCHEMA], add_generation_prompt=True)
            told, before, after, _ = text.split(SLOT)
        except Exception:  # a template that knows no tools may leave them out, or raise anything
            return
        if PROBE.name not in told:
            return
        own = (getattr(self._tokenizer, "response_template", None) or {}).get("fields", {})
        for form in map(_Format, (own, *KNOWN) if "tool_calls" in own else KNOWN):
            if opening := form.opening and form.opening.search(before):
                for end in range(len(after) + 1):
                    call = before[opening.start() :] + SLOT + after[:end]
                    if form.parse(call, [PROBE_SCHEMA]).calls == [PROBE]:
                        yield form, call


class _Format:
    """One response template, applied in two passes.

    transformers gives up a whole reply over one bad call. So it first only finds the calls, and
    then parses each by itself.
    """

    def __init__(self, fields: Fields) -> None:
        self._reasoning = next((name for name in REASONING if name in fields), REASONING[0])
        fields = {self._reasoning: THINKING} | fields
        patterns = {name: _patterns(field) for name, field in _load(fields).fields.items()}
        raw = {"repeats": True, "content_args": {"strip": False}, "transform": "{content}"}
        outline = {name: raw | pair for name, pair in patterns.items()}
        call = {key: value for key, value in fields["tool_calls"].items() if not _delimits(key)}
        if opening := patterns["tool_calls"].get("open_pattern"):
            call["open_pattern"] = opening
            outline["tool_calls"] |= {
                "open_pattern": f"(?P<opening>{opening})",
                "transform": ["{opening}", "{content}"],
            }
        self._outline = _load(outline)
        self._call = _load({"tool_calls": call | {"repeats": False}})
        self._is_typed = call.get("content") == "json"
        self.opening = self._outline.fields["tool_calls"].open_re

    def parse(self, text: str, tools: Schemas) -> Response:
        from transformers.utils import chat_parsing

        parser = chat_parsing.ResponseParser(self._outline, prefix="")
        for start in range(0, len(text), CHUNK_CHARS):
            parser.feed(text[start : start + CHUNK_CHARS])
        parts, _ = parser.finalize()
        regions = list(map("".join, parts.get("tool_calls", [])))
        calls, malformed = list[ToolCall | None](), ""
        for count, region in enumerate(regions, 1):
            is_closed = count < len(regions) or not text.endswith(region)
            calls += (found := [*self._calls_in(region, is_closed, tools)])
            malformed += region * (None in found)
        content, reasoning = ("".join(parts.get(key, [])) for key in ("content", self._reasoning))
        return Response(content.strip(), reasoning.strip(), calls, malformed)

    def follow(self) -> Callable[[str], Response]:
        from transformers.utils import chat_parsing

        def feed(text: str) -> Response:
            chunks = [event for event in parser.feed(text) if event["type"] == "region_chunk"]
            content, reasoning = (
                "".join(chunk["text"] for chunk in chunks if chunk["field"] == key)
                for key in ("content", self._reasoning)
            )
            return Response(content, reasoning, [])

        parser = chat_parsing.ResponseParser(self._outline, prefix="")
        return feed

    def closes(self, token: str) -> bool:
        return any(f.close_re and f.close_re.search(token) for f in self._outline.fields.values())

    def left_open(self, begun: str) -> str:
        """The marker of thinking that the prompt's part of the reply opened and did not close."""
        thinking = self._outline.fields[self._reasoning]
        if not (thinking.open_re and (markers := list(thinking.open_re.finditer(begun)))):
            return ""
        before, after = begun[: markers[-1].start()], begun[markers[-1].end() :]
        # Some templates keep tools' results inside the reply, and a result may quote the marker.
        is_quoted = after.strip() and self.opening.search(before)
        is_closed = thinking.close_re and thinking.close_re.search(after)
        return "" if is_quoted or is_closed else str(markers[-1][0])

    def _calls_in(self, region: str, is_closed: bool, tools: Schemas) -> Iterator[ToolCall | None]:
        """A call that is not closed runs into the next, so a region may hold several."""
        closing = self._outline.fields["tool_calls"].close_re
        needs_closing = closing and not closing.match("")
        starts = sorted({0, *(found.start() for found in self.opening.finditer(region))})
        for start, end in pairwise([*starts, len(region)]):
            if not needs_closing or (is_closed and end == len(region)):
                yield from self._read(region[start:end], tools)
            elif not TAG.fullmatch(region[start:end].strip()):  # a tag alone begins no call
                yield None

    def _read(self, text: str, tools: Schemas) -> list[ToolCall | None]:
        from transformers.utils.chat_parsing import parse_response

        if len(text) <= MAX_CALL_CHARS:
            with suppress(ValueError, KeyError, TypeError, RecursionError):  # it is malformed
                types = None if self._is_typed else [*tools]
                found = parse_response(text, self._call, prefix="", tools=types)["tool_calls"]
                return list(map(_as_call, found if isinstance(found, list) else [found]))
        return [None]


def _as_call(parsed: Any) -> ToolCall | None:
    match parsed:
        case {"function": {"name": str(name), "arguments": dict(arguments)}} if _is_shallow(
            arguments
        ):
            return ToolCall(name, arguments)
        case {"function": {"name": str(name), **rest}} if not rest:
            return ToolCall(name, {})
    return None


def _is_shallow(value: Any, levels: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list):
        return True
    inner = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(one, levels - 1) for one in inner)


def _load(fields: Fields) -> Any:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    return load_response_template({"start_anchor": SLOT, "fields": fields})  # no prompt is given


def _delimits(key: str) -> bool:
    return key.startswith(("open", "close"))


def _patterns(field: Any) -> dict[str, str]:
    """A field's delimiters, without a leading `\\s*`, which is quadratic on a run of spaces."""
    pair = {"open_pattern": field.open_re, "close_pattern": field.close_re}
    return {key: re.sub(r"^\\s\*[?+]?", "", one.pattern) for key, one in pair.items() if one}
