"""The turns of an episode with tools, as tokens. What the model wrote is never tokenized again."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from fleet.errors import ConfigError, describe
from fleet.models.messages import Message, normalize
from fleet.models.prompts import SLOT, Template
from fleet.models.responses import PROBE, ResponseParser, ToolCall, tool_exchange
from fleet.types import Rollout

JSON_CALL = '<tool_call>{"name": "its name", "arguments": {"a parameter": "its value"}}</tool_call>'
INSTRUCTIONS = "You can use these tools:\n{}\nTo use one, write {}"
UNKNOWN = "unknown"  # the name of the tool that a malformed call is for
QUESTION = {"role": "user", "content": "?"}


class Dialogue:
    """Renders the turns of an episode with tools, and reads the model's calls.

    A chat template whose calls can be parsed describes the tools in its own way. With any other, a
    system message describes them.
    """

    def __init__(
        self,
        template: Template,
        schemas: list[dict[str, Any]],
        parser: ResponseParser | None = None,
    ) -> None:
        self._template, self._tokenizer, self._schemas = template, template.tokenizer, schemas
        self._names = {schema.get("function", schema)["name"] for schema in schemas}
        try:
            self._parser = parser or ResponseParser(template)
            self._probe()
        except Exception as error:  # a chat template can raise anything
            raise ConfigError(f"task.tools: the chat template fails: {describe(error)}") from None

    @property
    def example(self) -> str:
        """A call in the form that the model should use."""
        return (self._parser.example or JSON_CALL).replace(SLOT, "some text")

    def begin(self, messages: Sequence[Message]) -> list[int]:
        if self._parser.example:
            return self._template.encode(messages, tools=self._schemas)
        messages = [*_without_tools(map(normalize, messages))]
        self._template.refuse_applied(messages)
        told = INSTRUCTIONS.format("\n".join(map(json.dumps, self._schemas)), JSON_CALL)
        if messages[0]["role"] == "system":
            told, messages = _joined(messages[0]["content"], told), messages[1:]
        if self._has_system:
            return self._template.encode([{"role": "system", "content": told}, *messages])
        first, *rest = messages
        return self._template.encode([first | {"content": _joined(told, first["content"])}, *rest])

    def after_reply(self, last_token: int, messages: Sequence[Message]) -> list[int]:
        """As `bridge` does, for messages that are no tool's."""
        tools = self._schemas if self._parser.example else None
        return self._template.after_reply(last_token, messages, tools=tools)

    def calls(self, turn: Rollout) -> list[ToolCall | None]:
        """None for one that is malformed."""
        return self._parser.parse(turn.prompt_ids, turn.token_ids, self._schemas).calls

    def bridge(self, last_token: int, results: Sequence[Message]) -> list[int]:
        """What comes between the model's turn and its next one, given the tools' messages."""
        shown, withheld = [], []
        for result in results:
            text, name = result["content"], result["name"]
            if SLOT in text or not self._parser.special_tokens.keys().isdisjoint(
                self._encode(text)
            ):
                withheld.append(text)  # so that a result cannot end its turn
                text = SLOT
            # The model chooses the name, which a template may write.
            shown.append({"name": name if name in self._names else UNKNOWN, "content": text})
        before, *after = self._after_turn(shown)
        ids = self._encode(before)
        for text, markup in zip(withheld, after, strict=True):
            ids += _as_text(self._tokenizer)(text).input_ids + self._encode(markup)
        has_ended = last_token in self._endings
        return ids[ids.index(last_token) + 1 :] if has_ended else ids

    def _probe(self) -> None:
        """Raises unless an episode can be rendered."""
        result = {"name": PROBE.name, "content": SLOT}
        system = [{"role": "system", "content": SLOT}, QUESTION]
        self._has_system = _holds(lambda: SLOT in self._template.apply(system))
        calling = [QUESTION, *tool_exchange([result] * 2)]
        self._has_parallel_calls = _holds(lambda: bool(self._template.apply(calling)))
        if SLOT not in self._template.apply([{"role": "user", "content": SLOT}]):
            raise ValueError("it leaves out the text of a message")
        self.begin([QUESTION])
        before, *_ = self._after_turn([result] * 2)
        self._endings = self._tokenizer.added_tokens_decoder.keys() & self._encode(before)
        """Tokens that lead to the results. A model that stops at one has written all before it."""

    def _after_turn(self, results: list[Message]) -> list[str]:
        """What the template writes after the model's last call, split at each result that is SLOT.

        Only this much is taken from it, since it may rewrite what came before, such as thinking.
        """
        if example := self._parser.example:
            turn, *answers = tool_exchange(results)
            if not self._has_parallel_calls:
                del turn["tool_calls"][:-1]
            chat, tools = [QUESTION, turn, *answers], self._schemas
            end_of_call = example.partition(SLOT)[2].replace(PROBE.name, results[-1]["name"])
        else:
            chat, tools = [QUESTION, {"role": "assistant", "content": SLOT}, _told(results)], None
            end_of_call = ""
        text = self._template.apply(chat, tools=tools, add_generation_prompt=True)
        slots = 1 + sum(result["content"] == SLOT for result in results)
        _, *pieces = text.rsplit(SLOT, slots)
        if len(pieces) < slots:
            raise ValueError("it leaves out the model's turn or a tool's result")
        return [pieces[0][len(end_of_call) :], *pieces[1:]]

    def _encode(self, text: str) -> list[int]:
        encoded = self._tokenizer(text, add_special_tokens=False, verbose=False)
        return list(encoded.input_ids)


@lru_cache(4)
def _as_text(tokenizer: Any) -> Callable[[str], Any]:
    """On a copy, since the option sets a flag that other threads' calls would see too."""
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return partial(deepcopy(tokenizer), **options)


def _without_tools(messages: Iterable[Message]) -> Iterator[Message]:
    """Earlier calls and their results as text, for a chat template that knows no tools."""
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        for message in [_told([*run])] if are_results else run:
            calls = [call["function"] for call in message.pop("tool_calls", ())]
            written = (
                f"<tool_call>{json.dumps(one, ensure_ascii=False)}</tool_call>" for one in calls
            )
            yield message | {"content": message["content"] + "".join(written)} if calls else message


def _told(results: Sequence[Message]) -> Message:
    if not all(isinstance(one["content"], str) for one in results):
        raise ValueError("with this chat template, a tool's result must be text")
    tagged = (f"<tool_response>\n{one['content']}\n</tool_response>" for one in results)
    return {"role": "user", "content": "\n".join(tagged)}


def _joined(*contents: Any) -> Any:
    """Two contents as paragraphs of one. It is a list of parts if either has images."""
    if all(isinstance(one, str) for one in contents):
        return "\n\n".join(contents)
    pieces = contents[0], "\n\n", contents[1]
    lists = ([{"type": "text", "text": one}] if isinstance(one, str) else one for one in pieces)
    return [part for parts in lists for part in parts]


def _holds(check: Callable[[], bool]) -> bool:
    try:
        return check()
    except Exception:  # a chat template refuses messages by raising anything
        return False
