"""From the three forms of a prompt to token ids, so that a bad prompt fails alone."""

import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from itertools import filterfalse, groupby, starmap, takewhile
from typing import Any, NamedTuple

from fleet.errors import ConfigError, describe
from fleet.models.images import MAX_IMAGES, Images, read_image
from fleet.models.messages import (
    TOO_MANY_IMAGES,
    images_in,
    is_image,
    normalize,
    text_of,
    with_json_arguments,
)
from fleet.models.model import Model, fetch
from fleet.models.vision import Vision
from fleet.types import MAX_PROMPT_CHARS, MAX_TOKENS, ErrorKind, Rollout

Chat = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Chat
Given = tuple[Prompt, Collection[Any]]
"""With its images, if it is token ids."""

SLOT = "\N{OBJECT REPLACEMENT CHARACTER}"  # stands for a message's text in a template
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
THINK = "<think>"
SHORT_CHARS = 1 << 16  # text that is tokenized without asking whether it can fit
CUT_TOKENS = 256  # far more than cutting a text can add
BLIND = "it has an image, and the model takes none"


class _TooLong(ValueError):
    pass


class WithImages(list[int]):
    """Expanded token ids, and the images that fill their image tokens."""

    def __init__(self, ids: Iterable[int], images: Images) -> None:
        super().__init__(ids)
        self.images = images


def images_of(ids: object) -> Images:
    return ids.images if isinstance(ids, WithImages) else ()


class PromptEncoder:
    def __init__(
        self,
        model: Model,
        *,
        trust_remote_code: bool = False,
        context: Callable[[], int] = lambda: MAX_TOKENS,
        options: Mapping[str, Any] | None = None,
        processor_options: Mapping[str, Any] | None = None,
        max_images: int = MAX_IMAGES,
    ) -> None:
        """`context` gives the longest sequence that is served. `options` go to the template."""
        self._options, self._processor_options = options or {}, processor_options or {}
        self._model, self._trust_remote_code, self._context = model, trust_remote_code, context
        self.max_images = max_images * model.shape.takes_images

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer  # slow to import, and token ids do not need it

        folder = fetch(self._model, weights=False)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=self._trust_remote_code)

    @cached_property
    def vision(self) -> Vision | None:
        if not self.max_images:
            return None
        folder = fetch(self._model, weights=False)
        return Vision(folder, self._processor_options, self._trust_remote_code)

    @cached_property
    def template(self) -> "Template":
        return Template(self.tokenizer, self._context, self.vision, **self._options)

    def encode(self, prompt: Prompt, images: Collection[Any] = ()) -> list[int] | Rollout:
        """Its token ids, or the failed rollout that stands for each of its samples.

        `images` are those of a prompt that is token ids already.
        """
        is_chat = isinstance(prompt, Collection) and isinstance(_first(prompt), Mapping)
        # Loaded outside the `try`: a missing tokenizer is not this prompt's fault.
        template: Any = self.template if is_chat or isinstance(prompt, str) else None
        try:
            if template and len(images):
                raise ValueError("images= is for token ids. A chat has its images in its messages")
            return self.token_ids(template.encode(prompt) if template else prompt, images)
        except Exception as error:  # a chat template can raise anything
            too_long = isinstance(error, _TooLong)
            kind = ErrorKind.PROMPT_TOO_LONG if too_long else ErrorKind.INVALID_PROMPT
            detail = str(error) if too_long else describe(error)
            return Rollout(prompt_ids=[], error=kind, error_detail=ascii(detail)[1:-1])

    def encode_all(self, given: Sequence[Given]) -> list[list[int] | Rollout]:
        """An image processor takes tenths of a second, and releases the GIL for most of that."""
        if not self.max_images or len(given) < 2:
            return [*starmap(self.encode, given)]
        first = self.encode(*given[0])  # alone, since it loads the processor
        with ThreadPoolExecutor() as threads:
            return [first, *threads.map(lambda pair: self.encode(*pair), given[1:])]

    def token_ids(self, values: Any, images: Collection[Any] = ()) -> list[int]:
        no_list = isinstance(values, str | bytes | bytearray | Mapping | Set)
        if no_list or not hasattr(values, "__len__"):
            raise TypeError(f"expected a list of token ids, not {type(values).__name__}")
        if len(values) > MAX_TOKENS:
            raise _TooLong(f"more than {MAX_TOKENS:,} tokens")
        ids = list(map(operator.index, values))
        if not ids:
            raise ValueError("it has no tokens")
        if min(ids) < 0 or max(ids) >= self._model.shape.vocabulary:
            raise ValueError(f"token ids must be from 0 to {self._model.shape.vocabulary - 1}")
        if not len(images := images_of(values) or images):
            return ids
        if not self.max_images:
            raise ValueError(BLIND)
        if len(images) > MAX_IMAGES:
            raise ValueError(TOO_MANY_IMAGES)
        return WithImages(ids, tuple(map(read_image, images)))


def _first(items: Collection[Any]) -> Any:
    """A scalar array or tensor passes for a collection, and has no items."""
    return next(iter(items), None) if getattr(items, "ndim", 1) else None


def is_unfinished(chat: Chat) -> bool:
    """Whether it ends in the beginning of the reply, which the model is to continue."""
    return chat[-1]["role"] == "assistant" and not chat[-1].get("tool_calls")


def _parts(content: Any) -> list[Mapping[str, Any]]:
    """A template needs only to know where an image is."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [{"type": "image"} if is_image(part) else part for part in content]


class _Markup(NamedTuple):
    """What a chat template writes around messages."""

    bos: str = ""
    """If it writes one."""
    openings: tuple[str, ...] = ()
    """That, and the first tag or word after it."""
    user: tuple[str, ...] = ()
    """The tag before the user's text, if there is one."""
    handover: str = ""
    """Between the user's text and the assistant's."""
    generation: str = ""
    """The same, and whatever else it writes for the model to go on from."""


class Template:
    """Tokenizes text and chats. What a prompt already has, it is not given again."""

    def __init__(
        self,
        tokenizer: Any,
        context: Callable[[], int] = lambda: MAX_TOKENS,
        vision: Vision | None = None,
        /,
        **options: Any,
    ) -> None:
        self.tokenizer, self._context, self._options = tokenizer, context, options
        self._vision = vision
        self._check_options()
        self._needs_parts = False
        if len(self._around("user")) < 2:  # a vision model's template may drop plain text
            self._needs_parts = True  # to try it
            self._needs_parts = len(self._around("user")) == 2
        self._markup = self._probe()
        self._added: str = tokenizer.decode(tokenizer("").input_ids[:1])
        """What the tokenizer puts before text: BOS, or nothing."""

    def with_options(self, options: Mapping[str, Any]) -> "Template":
        return Template(self.tokenizer, self._context, self._vision, **{**self._options, **options})

    def encode(self, prompt: str | Chat, **options: Any) -> list[int]:
        """`options` go to the chat template."""
        if isinstance(prompt, str):
            as_chat = not self._markup.bos and self.is_applied(prompt)
            has_bos = prompt.lstrip().startswith(self._added)
            return self.tokenize(prompt, add_special_tokens=not (as_chat or has_bos))
        chat = list(map(normalize, prompt))
        if images := images_in(chat):
            return self._with_images(chat, images, options)
        if len(chat) == 1 and not options and (text := self.applied_in(chat)):
            return self.encode(text)
        self.refuse_applied(chat)
        return self.tokenize(self._render(chat, **options), add_special_tokens=False)

    def apply(self, chat: Chat, /, **options: Any) -> str:
        """The chat template's text for normalized messages."""
        render = partial(self.tokenizer.apply_chat_template, **self._options | options)
        if self._needs_parts or images_in(chat):
            chat = [{**one, "content": _parts(one["content"])} for one in chat]
        try:
            return str(render([*chat], tokenize=False))
        except TypeError:  # DeepSeek's joins a call's arguments to text
            return str(render([*map(with_json_arguments, chat)], tokenize=False))

    def after_reply(self, last_token: int, chat: Chat, **options: Any) -> list[int]:
        """What leads from a reply that ended in this token, through these messages, to the next.

        Only this much is taken from the template, since it may rewrite what came before.
        """
        before = [{"role": "user", "content": "?"}, {"role": "assistant", "content": SLOT}]
        if images := images_in(chat):
            options = self._options_for(images, options)
        text = self.apply([*before, *chat], add_generation_prompt=True, **options)
        if not (after := text.partition(SLOT)[2]):
            raise ValueError("the chat template leaves out the model's turn")
        ids = self.tokenize(after, add_special_tokens=False)
        ids = self._vision.expand(after, images) if self._vision and images else ids
        ending = self._endings.get(last_token)
        return ids if ending is None else ids[ids.index(ending) + 1 :]

    @cached_property
    def _endings(self) -> dict[int, int]:
        """For each token that may end a reply, the one that it stands for before another turn.

        They differ in gpt-oss, whose template ends the last reply otherwise than any other turn.
        """

        def added(markup: Sequence[str]) -> list[int]:
            """Its first run of them. A reply that is cut off may end in any later one."""
            ids = self.tokenize("".join(markup), add_special_tokens=False)
            written = (token for token in ids if self.tokenizer.decode([token]).strip())
            runs = groupby(written, self.tokenizer.added_tokens_decoder.__contains__)
            return next(([*run] for are_added, run in runs if are_added), [])

        around = self._around("user", "assistant", "user")
        of_user, closing = added(around[1:2]), added(around[2:3])
        last = added(self._around("user", "assistant", prompting=False)[2:])
        is_shared = closing and closing[:1] == of_user[:1]  # so it opens no turn
        stand_ins = dict.fromkeys(last[:1], closing[0]) if is_shared else {}
        return stand_ins | {token: token for token in closing}

    def is_applied(self, text: str) -> bool:
        """Only its ends count, since a prompt may quote a conversation."""
        _, openings, user, handover, generation = self._markup
        begins = (text := text.strip()).startswith(openings)
        if not (closing := TAG.search(handover)):  # a word such as "Answer:" proves less than a tag
            return begins and bool(handover) and handover in text
        goes_on = any(tag in text[1:] for tag in (closing[0], *user))
        return (begins and goes_on) or text.endswith((handover, generation))

    def applied_in(self, chat: Chat) -> str | None:
        """The user's first message, if that is a whole templated prompt."""
        content = next((m.get("content") for m in chat if m["role"] == "user"), None)
        text = text_of([*filterfalse(is_image, content)] if isinstance(content, list) else content)
        return text if text and self.is_applied(text) else None

    def refuse_applied(self, chat: Chat) -> None:
        """For a chat that is to be given more than one message's text."""
        if self.applied_in(chat):
            raise ValueError(
                "its text already has the chat template, so it takes no system message, "
                "other message or tools"
            )

    def reply_begun(self, text: str) -> str | None:
        """What a templated prompt holds of the assistant's turn. None if it has no such turn."""
        handover = self._markup.handover
        return text.rpartition(handover)[2] if handover and handover in text else None

    def _with_images(self, chat: Chat, images: Images, options: dict[str, Any]) -> WithImages:
        options = self._options_for(images, options)
        assert self._vision
        if self.applied_in(chat):
            raise ValueError("its text already has the chat template. With images, leave that out")
        text = self._render(chat, **options)
        self.tokenize(text, add_special_tokens=False)  # for its limits
        return WithImages(self._vision.expand(text, images), images)

    def _options_for(self, images: Images, options: dict[str, Any]) -> dict[str, Any]:
        if not self._vision:
            raise ValueError(BLIND)
        if len(images) > MAX_IMAGES:
            raise ValueError(TOO_MANY_IMAGES)
        own = self._vision.processor.chat_template  # the tokenizer's may know no images
        return {"chat_template": own} | options if own else options

    def _render(self, chat: Chat, **options: Any) -> str:
        chat = list(map(self._without_bos, chat))
        if not is_unfinished(chat):
            return self.apply(chat, add_generation_prompt=True, **options)
        if not (begun := str(chat[-1]["content"])).lstrip().startswith(THINK):
            return self.apply(chat, continue_final_message=True, **options)
        # Templates drop or close the thinking in a message, so this is added as if it were sampled.
        before = self.apply(chat[:-1], add_generation_prompt=True, **options)
        return re.sub(r"(<think>\s*)?(</think>\s*)?\Z", "", before) + begun.lstrip()

    def _without_bos(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(content := message["content"], str):
            return message
        return {**message, "content": content.removeprefix(self._markup.bos)}

    def tokenize(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if len(text) > MAX_PROMPT_CHARS:
            raise _TooLong(f"more than {MAX_PROMPT_CHARS:,} characters")
        encode = partial(self.tokenizer, add_special_tokens=add_special_tokens, verbose=False)
        # Tokenizing takes 200 bytes for each character, so no more is read than could fit.
        limit = self._context() if len(text) > SHORT_CHARS else 0
        size = max(SHORT_CHARS, 5 * limit)
        while size < len(text):
            if len(encode(text[:size]).input_ids) > limit + CUT_TOKENS:
                raise _TooLong(f"{len(text):,} characters do not fit in max_model_len={limit:,}")
            size *= 2
        return list(encode(text).input_ids)

    def _check_options(self) -> None:
        """A template that is missing or fails by itself is let through, as text needs none."""

        def failure(options: Mapping[str, Any]) -> str | None:
            chat, fixed = [{"role": "user", "content": "?"}], {"add_generation_prompt": True}
            try:
                self.tokenizer.apply_chat_template(chat, tokenize=False, **{**options, **fixed})
            except Exception as error:  # a chat template can raise anything
                return describe(error)
            return None

        bare = {"chat_template": self._options.get("chat_template")}
        if (cause := failure(self._options)) and not failure(bare):
            raise ConfigError(f"chat_template_kwargs: the chat template fails with them: {cause}")

    def _around(self, *roles: str, prompting: bool = True) -> list[str]:
        """What the template writes around the text of messages with these roles."""
        chat = [{"role": role, "content": SLOT} for role in roles]
        try:
            return self.apply(chat, add_generation_prompt=prompting).split(SLOT)
        except Exception:  # there is no template, or it refuses these roles
            return []

    def _probe(self) -> _Markup:
        around = self._around
        if len(asked := around("user")) != 2:
            return _Markup()
        bos = self.tokenizer.bos_token or ""
        bos = bos if asked[0].lstrip().startswith(bos) else ""
        heads = (one.strip().removeprefix(bos) for one in asked[:1] + around("system", "user")[:1])
        firsts = (re.match(rf"\s*({TAG.pattern}|\S+)", head) for head in heads)
        columns = zip(asked[1], *around("user", "assistant", "user")[1:2], strict=False)
        handover = "".join(one[0] for one in takewhile(lambda one: len(set(one)) == 1, columns))
        handover = re.sub(r"<[^<>]*\Z", "", handover.partition(THINK)[0])  # no half of a tag
        openings = tuple(filter(None, [bos, *(first[1] for first in firsts if first)]))
        user = tuple(TAG.findall(asked[0].removeprefix(bos))[-1:])
        return _Markup(bos, openings, user, handover.strip(), asked[1].strip())
