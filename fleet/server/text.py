"""The text of a choice that is streamed. What has been sent cannot be taken back."""

from collections.abc import Callable, Sequence

CONTEXT_TOKENS = 4  # a token's text depends on those before it


class Detokenizer:
    """It holds back half a character, and whatever could be the beginning of a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], prompt_ids: list[int], stop: Sequence[str]
    ) -> None:
        self._decode, self._ids = decode, prompt_ids[-CONTEXT_TOKENS:]
        self._read = len(self._ids)
        self._held, self._holding = "", max(map(len, stop), default=1) - 1

    def add(self, token_ids: list[int]) -> str:
        self._ids += token_ids
        if (text := self._decode(self._ids)).endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        text = self._held + text[len(self._decode(self._ids[: self._read])) :]
        self._ids = self._ids[self._read :]
        self._read, ready = len(self._ids), max(0, len(text) - self._holding)
        self._held = text[ready:]
        return text[:ready]


class Sent:
    """One field of a choice. If the whole is `stripped`, space at the ends is held back."""

    def __init__(self, *, stripped: bool = False) -> None:
        self._stripped, self._text, self._held = stripped, "", ""

    def add(self, text: str) -> str:
        if self._stripped:
            waiting = self._held + text if self._text else text.lstrip()
            self._held = waiting[len(text := waiting.rstrip()) :]
        self._text += text
        return text

    def rest(self, whole: str) -> str:
        """A rollout that was continued may lack the space with which it began."""
        if whole.startswith(self._text):
            return whole[len(self._text) :]
        return whole.lstrip()[len(self._text.lstrip()) :]
