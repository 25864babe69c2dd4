"""A row's images: where datasets keep them, and what is noted of each without decoding it."""

import ast
import io
import mmap
import os
import re
import zlib
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import xxhash
from PIL import Image

from fleet.models.images import MAX_IMAGE_BYTES, MAX_IMAGES, read_image
from fleet.models.messages import TOO_MANY_IMAGES, Message, is_image, normalize
from fleet.models.prompts import is_unfinished

COLUMNS = ("images", "image")
MARK = "<image>"  # verl's
PLACE = {"type": "image"}  # TRL's
NAMES_AN_IMAGE = re.compile(r"^data:image/|\.(png|jpe?g|webp|gif|bmp|tiff?)(\?|$)", re.IGNORECASE)
ZIPPED = re.compile(r"zip://(.+)::(/.+)")  # as `datasets` names a file in a local archive
COMPRESSED = (b"\x89PNG", b"\xff\xd8")
END_BYTES = 64 << 10


class RowImage(NamedTuple):
    source: Any
    """Once it is inspected: a path, or the contents of its file."""
    column: str | None = None
    """None if it was in a message."""
    size: tuple[int, int] = (0, 0)
    digest: bytes = b""

    @property
    def given(self) -> Path | bytes:
        return self.source if isinstance(self.source, Path) else bytes(self.source)


def take_images(
    prompt: Any, row: MutableMapping[str, Any], folder: Path, *, expected: bool
) -> tuple[RowImage, ...]:
    """Moves them out of the row and its messages, which keep their places. Raises ValueError.

    Unless they are `expected`, a column `image` may hold other text, such as a container's name.
    """
    column = next((name for name in COLUMNS if row.get(name) not in (None, "", [])), None)
    written = [*filter(is_image, _written_parts(prompt))]
    cells = [] if column is None else _cells(row[column])
    if not (written or (expected and cells) or any(map(looks_like_an_image, cells))):
        return ()
    places = (part for message in _chat(prompt) for part in _parts(message) if is_image(part))
    held = [*map(_held_by, places)] or [None] * len(cells)
    if len(held) > MAX_IMAGES:
        raise ValueError(TOO_MANY_IMAGES)
    if (empty := held.count(None)) and empty != len(cells):
        has = f"its column {column or COLUMNS[0]!r} has {len(cells)}"
        raise ValueError(f"its prompt has places for {empty} image(s), and {has}")
    for part in written:
        part.clear()
        part.update(PLACE)
    if column and empty:
        row[column] = None
    sources = ((cells.pop(0), column) if one is None else (one, None) for one in held)
    return tuple(RowImage(_located(source, folder), where) for source, where in sources)


def looks_like_an_image(cell: Any) -> bool:
    if isinstance(cell, Mapping):
        cell = _held_by(cell)
    return isinstance(cell, bytes) or (isinstance(cell, str) and bool(NAMES_AN_IMAGE.search(cell)))


def inspect(image: RowImage) -> RowImage:
    """Reads its header, and of a large file only the ends. Raises ValueError."""
    if is_file := isinstance(path := image.source, Path):
        with suppress(OSError, ValueError):  # reading it whole then succeeds, or says why not
            if path.is_file() and path.stat().st_size <= MAX_IMAGE_BYTES:
                with (
                    open(path, "rb") as file,
                    mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
                ):
                    return _noted(image, data, read_image(_ends(data)))
    contents = read_image(image.source)
    return _noted(image if is_file else image._replace(source=contents), contents, contents)


def without_images(prompt: Any) -> list[Any]:
    """The messages of a prompt that has images, with only their text."""
    return [
        one | {"content": [part for part in parts if not is_image(part)]}
        if (parts := _parts(one))
        else one
        for one in _chat(prompt)
    ]


def with_images(prompt: Any, images: Sequence[Any]) -> list[Message]:
    """Normalized messages, but that no image is read. Raises ValueError."""
    chat, pending = list(map(normalize, without_images(prompt))), iter(images)
    contents = list(map(_parts, _chat(prompt)))
    if not any(is_image(part) for parts in contents for part in parts):  # as TRL places them
        first = next((index for index, one in enumerate(chat) if one["role"] == "user"), 0)
        contents[first] = [PLACE] * len(images) + contents[first]
    for message, parts in zip(chat, contents, strict=True):
        if any(map(is_image, parts)):
            message["content"] = [
                PLACE | {"image": next(pending)} if is_image(part) else _text(part["text"])
                for part in parts
            ]
    if is_unfinished(chat) and not isinstance(chat[-1]["content"], str):
        raise ValueError("the reply that it begins has an image")
    return chat


def _chat(prompt: Any) -> list[Any]:
    return prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]


def _written_parts(prompt: Any) -> Iterator[Any]:
    for message in prompt if isinstance(prompt, list) else ():
        if isinstance(message, dict) and isinstance(content := message.get("content"), list):
            yield from content


def _parts(message: Any) -> list[Any]:
    """With a place for each mark in its text. Whatever is malformed is left for `normalize`."""
    content = message.get("content") if isinstance(message, dict) else None
    parts: list[Any] = []
    for part in (
        content if isinstance(content, list) else [_text(content)] * isinstance(content, str)
    ):
        text = part.get("text") if isinstance(part, dict) and not is_image(part) else None
        if isinstance(text, str) and MARK in text:
            parts += (
                PLACE if one == MARK else _text(one) for one in re.split(f"({MARK})", text) if one
            )
        else:
            parts.append(part)
    return parts


def _text(text: Any) -> Message:
    return {"type": "text", "text": text}


def _held_by(part: Mapping[str, Any]) -> Any:
    """None for a part that only marks a place."""
    if part.get("base64"):
        return f"data:;base64,{part['base64']}"
    return next(filter(None, map(part.get, ("image", "image_url", "url", "bytes", "path"))), None)


def _cells(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.startswith("["):  # a list, as it is written in a CSV file
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            cell = ast.literal_eval(cell)
    return [one for one in (cell if isinstance(cell, list) else [cell]) if one is not None]


def _located(given: Any, folder: Path) -> Any:
    """A path starts from the folder of the row's file."""
    while isinstance(given, Mapping) and (inner := _held_by(given)):
        given = inner
    if not isinstance(given, str):
        return given
    if (zipped := ZIPPED.fullmatch(given)) and os.path.isfile(zipped[2]):
        return _unzipped(*zipped.groups())
    if re.match(r"data:|\w+://", name := given.removeprefix("file://"), re.IGNORECASE):
        return given
    return folder / os.path.expanduser(name)


def _unzipped(member: str, archive: str) -> bytes:
    try:
        with _archive(archive, os.stat(archive).st_mtime_ns).open(member) as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except (OSError, KeyError, BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot read {member} in {archive}: {error}") from None


@lru_cache(8)
def _archive(path: str, _changed: int) -> ZipFile:
    """Opening one reads its whole index."""
    return ZipFile(path)


def _ends(data: bytes | mmap.mmap) -> bytes:
    """Any change to a compressed picture shows in its length or its last bytes."""
    is_long = len(data) > 2 * END_BYTES and data[:4].startswith(COMPRESSED)
    return data[:END_BYTES] + data[-END_BYTES:] if is_long else data[:]


def _noted(image: RowImage, data: bytes | mmap.mmap, header: bytes) -> RowImage:
    digest = xxhash.xxh3_128_digest(_ends(data), seed=len(data))
    return image._replace(size=Image.open(io.BytesIO(header)).size, digest=digest)
