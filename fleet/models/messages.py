"""Chat messages, from the forms that datasets and clients write to the one that templates read."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeGuard

from fleet.models.images import MAX_IMAGES, Images, read_image

Message = dict[str, Any]

IMAGE_PARTS = ("image", "image_url", "input_image")
TOO_MANY_IMAGES = f"a prompt is limited to {MAX_IMAGES} images"


class NotText(ValueError):
    """A message holds neither text nor an image, but something such as audio."""


class _FromJson(dict[str, Any]):
    """Arguments whose nulls their author meant, so that normalizing again keeps them."""


def normalize(message: Any, *, paths: bool = True) -> Message:
    """With text as its content, and a mapping as each call's arguments. Raises ValueError.

    A content with images stays a list of parts, which hold their bytes. Without `paths`, no file
    is opened for them.
    """
    try:
        fields = _without_nulls(message) if isinstance(message, Mapping) else {}
    except RecursionError:
        raise ValueError("a message is nested too deeply") from None
    if not _is_list(calls := fields.pop("tool_calls", [])):
        raise ValueError(f"tool_calls must be a list, not {type(calls).__name__}")
    if calls:
        fields["tool_calls"] = list(map(_call, calls))
    if calls or fields.get("role") == "tool":
        fields.setdefault("content", "")
    if not (isinstance(fields.get("role"), str) and "content" in fields):
        raise ValueError("each message needs a role and a content")
    if (text := text_of(content := fields["content"])) is not None:
        return {**fields, "content": text}
    if not (_is_list(content) and all(is_image(p) or text_of([p]) is not None for p in content)):
        raise NotText(f"content must be text, or a list of text and images, not {content!r:.80}")
    if sum(map(is_image, content)) > MAX_IMAGES:
        raise ValueError(TOO_MANY_IMAGES)
    return {**fields, "content": [_part(part, paths) for part in content]}


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS


def images_in(chat: Iterable[Mapping[str, Any]]) -> Images:
    """Of normalized messages, in their order."""
    contents = (one["content"] for one in chat if not isinstance(one["content"], str))
    return tuple(part["image"] for content in contents for part in content if is_image(part))


def text_of(content: Any) -> str | None:
    """None unless it is text, or parts that are all text."""
    if not _is_list(content):
        return content if isinstance(content, str) else None
    texts = []
    for part in content:
        text = part.get("text") if isinstance(part, Mapping) and not is_image(part) else None
        if not isinstance(text, str):
            return None
        texts.append(text)
    return "\n".join(texts)


def with_json_arguments(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """A normalized message, with its calls' arguments as text again."""

    def as_text(call: Message) -> Message:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    calls = list(map(as_text, message.get("tool_calls", [])))
    return {**message, "tool_calls": calls} if calls else message


def _part(part: Mapping[str, Any], paths: bool) -> Message:
    if not is_image(part):
        return {"type": "text", "text": part["text"]}
    given = next((part[key] for key in ("image", "image_url", "url", "path") if key in part), None)
    if isinstance(given, Mapping):
        given = given.get("url", given)
    if given is None and "base64" in part:
        given = f"data:;base64,{part['base64']}"
    if given is None:
        raise ValueError("a part of the type image holds no image")
    return {"type": "image", "image": read_image(given, paths=paths)}


def _call(call: Any) -> Message:
    if isinstance(call, dict) and "function" not in call:  # some datasets hold only the function
        call = {"function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"each tool call needs a function with a name, not {call!r:.80}")
    arguments = _arguments(function.get("arguments") or {})
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def _arguments(given: Any) -> dict[str, Any]:
    wrong = f"a tool call's arguments must be a JSON object, not {given!r:.80}"
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        raise ValueError(wrong) from None
    if not isinstance(arguments, dict):
        raise ValueError(wrong)
    return arguments if arguments is given else _FromJson(arguments)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each mapping in a column the keys of all the others, with None as their value."""
    if isinstance(value, Mapping) and not isinstance(value, _FromJson):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if _is_list(value) else value


def _is_list(value: Any) -> TypeGuard[Collection[Any]]:
    """pandas reads a list from Parquet as an array."""
    return isinstance(value, Collection) and not isinstance(value, str | bytes | Mapping)
