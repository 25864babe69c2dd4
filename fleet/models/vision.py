"""A vision-language model's processor, which turns images into tokens and tensors."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fleet.errors import describe
from fleet.models.images import decode, read_image


def has_processor(folder: Path) -> bool:
    return any(folder.glob("*processor_config.json"))


class Vision:
    def __init__(
        self, folder: Path, options: Mapping[str, Any], trust_remote_code: bool = False
    ) -> None:
        """`options` are vLLM's `mm_processor_kwargs`, and are applied as vLLM applies them."""
        self._folder, self._options, self._trust_remote_code = folder, options, trust_remote_code

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor  # slow to import

        trust = self._trust_remote_code
        return AutoProcessor.from_pretrained(self._folder, trust_remote_code=trust, **self._options)

    @property
    def token(self) -> int:
        """The id in whose place the model puts an image's features."""
        return int(self.processor.image_token_ids[0])

    def expand(self, text: str, images: Sequence[bytes]) -> list[int]:
        """The ids of templated text, with as many image tokens as each image needs."""
        mark = self.processor.image_token
        if (marks := text.count(mark)) != len(images):
            raise ValueError(f"it has {len(images)} image(s), and its text has {marks} {mark}")
        return list(self._process(text, images)["input_ids"][0].tolist())

    def inputs(self, images: Sequence[bytes]) -> dict[str, Any]:
        """The model's arguments for one row that has these images and no text."""
        return dict(self._process(self.processor.image_token * len(images), images))

    def check_options(self) -> None:
        """Raises ValueError if the processor cannot follow them, or the tower could not."""
        blank = [read_image(Image.new("RGB", (224, 224)))]
        plain = Vision(self._folder, {}, self._trust_remote_code).inputs(blank)
        try:
            given = self.inputs(blank)
        except Exception as error:  # a model's processor can raise anything
            raise ValueError(f"the image processor fails with them: {describe(error)}") from None
        tower = json.loads((self._folder / "config.json").read_bytes())["vision_config"]
        fixed = (tower.get("image_size"),) * 2  # most towers have a position for each patch of this
        usual, tile = (np.shape(one.get("pixel_values", ()))[-2:] for one in (plain, given))
        if usual == fixed != tile:
            raise ValueError(
                f"they make tiles of {tile[0]} pixels, and the vision tower takes only {fixed[0]}"
            )

    def _process(self, text: str, images: Sequence[bytes]) -> Any:
        return self.processor(
            text=[text],
            images=[[*map(decode, images)]],
            add_special_tokens=False,
            return_tensors="pt",
            **self._options,
        )
