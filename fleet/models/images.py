"""An image as users give it, and as it travels: the contents of an image file."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

MAX_IMAGES = 256  # in one prompt
MAX_IMAGE_BYTES = 64 << 20
MAX_PIXELS = 1 << 26
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # some of Pillow's others run programs

Images = tuple[bytes, ...]


def read_image(given: Any, *, paths: bool = True) -> bytes:
    """Of a PIL image, bytes, a `data:` URL, a path, or a cell of `datasets`. Raises ValueError."""
    if isinstance(given, Mapping):
        given = given.get("bytes") or given.get("path")
    if isinstance(given, Image.Image):
        _check_size(given)
        _as_rgb(given).save(file := io.BytesIO(), "PNG", compress_level=1)
        given = file.getvalue()
    elif isinstance(given, str) and given[:5].lower() == "data:":
        try:
            given = base64.b64decode(given.partition(";base64,")[2])
        except ValueError as error:
            raise ValueError(f"an image's data: URL is not base64: {error}") from None
    elif isinstance(given, str | os.PathLike):
        if not paths or "://" in str(given)[:16]:
            accepted = "a path or a data: URL" if paths else "a data: URL"
            raise ValueError(f"no image is fetched, so give {accepted}, not {given!r:.80}")
        given = _read(Path(given).expanduser())
    if not isinstance(given, bytes):
        raise ValueError(f"expected a PIL image, a path or a data: URL, not {given!r:.80}")
    if len(given) > MAX_IMAGE_BYTES:
        raise ValueError(f"an image is limited to {MAX_IMAGE_BYTES >> 20} MiB")
    _open(given)
    return given


def decode(data: bytes) -> Image.Image:
    """The client, the engines and the trainer all see the pixels that this gives."""
    image = _open(data)
    try:
        return _as_rgb(image)
    except Exception as error:  # Pillow's decoders raise many unrelated types
        raise ValueError(f"an image is damaged: {error}") from None


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():  # a pipe would never end
            raise ValueError(f"there is no image at {str(path)!r:.200}")
        with open(path, "rb") as file:
            return file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {str(path)!r:.200}: {error.strerror}") from None


def _open(data: bytes) -> Image.Image:
    """It reads only the header."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ValueError(f"an image is limited to {MAX_PIXELS:,} pixels") from None
    except OSError:
        raise ValueError(f"an image must be one of {', '.join(FORMATS)}") from None
    _check_size(image)
    return image


def _check_size(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"an image is limited to {MAX_PIXELS:,} pixels, and needs one")


def _as_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it
        image = image.convert("I").point(lambda value: value / 256)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
