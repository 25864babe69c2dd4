import base64
import io
import os
import random

import pytest
from PIL import Image

from fleet.models import images
from fleet.models.images import decode, read_image
from fleet.models.messages import images_in, normalize
from fleet.models.model import Model
from fleet.models.prompts import PromptEncoder
from tests.support.models import save, tiny_model


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


RED = Image.new("RGB", (32, 32), "red")
PNG = file_of(RED)
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]


def test_every_form_of_a_part_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(PNG)
    parts = [{"type": "image", "image": one} for one in (RED, PNG, path, URL, {"bytes": PNG})]
    parts += [{"type": "image", "path": str(path), "text": None}, {"type": "image", "url": URL}]
    parts += [{"type": "image", "base64": BASE64}, {"type": "input_image", "image_url": URL}]
    parts += [{"type": "image_url", "image_url": {"url": URL, "detail": "low"}}]
    message = normalize(*asking(*parts))
    assert [decode(one).tobytes() for one in images_in([message])] == [RED.tobytes()] * len(parts)
    assert normalize(message, paths=False) == message


def test_an_image_is_seen_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert decode(file_of(Image.new("RGB", (8, 4)), "JPEG", exif=turned)).size == (4, 8)
    assert decode(file_of(Image.new("RGBA", (1, 1)))).getpixel((0, 0)) == (255, 255, 255)
    assert decode(file_of(Image.new("I;16", (1, 1), 1 << 15))).getpixel((0, 0)) == (128,) * 3


@pytest.mark.parametrize(
    "given, cause",
    [
        ("http://127.0.0.1:1/a.png", "no image is fetched"),
        ("missing.png", "no image at 'missing.png'"),
        ("data:image/png;base64,a", "not base64"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "must be one of PNG"),
        (file_of(Image.new("1", (9000, 9000))), "limited to 67,108,864 pixels"),
        (7, "expected a PIL image"),
    ],
    ids=range(6),
)
def test_a_bad_image_is_refused_with_the_cause(given, cause):
    with pytest.raises(ValueError, match=cause):
        read_image(given)


def test_no_file_is_read_past_the_limit_or_waited_for(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    (large := tmp_path / "large.png").write_bytes(PNG)
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", len(PNG) - 1)
    for path, cause in (pipe, "there is no image"), (large, "MiB"):
        with pytest.raises(ValueError, match=cause):
            read_image(path)


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl"])
def test_the_ids_are_those_of_transformers_own_processor(kind, tmp_path):
    encoder = PromptEncoder(Model.find(str(save(tiny_model(kind), tmp_path))))
    wide = Image.new("RGB", (96, 32), "blue")
    chat = asking({"type": "image", "image": RED}, {"type": "image", "image": wide})
    apply = encoder.vision.processor.apply_chat_template
    (expected,) = apply(chat, tokenize=True, add_generation_prompt=True)
    assert (ids := encoder.encode(chat)) == expected and len(ids.images) == 2
    cut = encoder.encode(asking({"type": "image", "image": PNG[:50]}))
    assert (cut.error, "damaged" in cut.error_detail) == ("invalid_prompt", True)


def test_a_text_model_refuses_an_image(tiny_llama):
    encode = PromptEncoder(Model.find(str(tiny_llama))).encode
    for refused in encode(asking({"type": "image", "image": RED})), encode([5], [RED]):
        assert refused.error == "invalid_prompt" and "takes none" in refused.error_detail
    assert "is for token ids" in encode("text", [RED]).error_detail


def test_a_png_with_a_broken_chunk_is_damaged():
    noise = Image.frombytes("RGB", (200, 200), random.Random(0).randbytes(120_000))
    head, mark, tail = file_of(noise).rpartition(b"IDAT")
    assert mark in head
    with pytest.raises(ValueError, match="damaged: broken PNG"):
        decode(read_image(head + bytes(4) + tail))


def test_text_with_an_image_is_not_templated_twice(tmp_path):
    encoder = PromptEncoder(Model.find(str(save(tiny_model("idefics3"), tmp_path))))
    text = encoder.template.apply([{"role": "user", "content": "?"}], add_generation_prompt=True)
    parts = [{"type": "image", "image": RED}, {"type": "text", "text": text}]
    given = [([{"role": "user", "content": parts}], ()), (asking(parts[0]), ()), ([5], [RED])]
    refused, *rest = encoder.encode_all(given)
    assert "already has the chat template" in refused.error_detail
    assert rest == [encoder.encode(*pair) for pair in given[1:]]
