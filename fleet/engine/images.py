"""A prompt with images, as vLLM's engine takes it.

vLLM would expand a prompt's image tokens itself, and ours are already expanded. So it processes
each image alone, and the result is placed in the very ids that the rollout names.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm.inputs import mm_input, tokens_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from fleet.errors import describe
from fleet.models.images import decode

FEWEST_TOKENS = 4  # that any model makes of an image


class BadImage(ValueError):
    """It fails its request, and the engine is sound."""


@dataclass(frozen=True)
class Processed:
    tokens: list[int]
    """With those that the model wants around it."""
    span: list[int]
    """From the first token that its features replace to the last."""
    is_embed: torch.Tensor | None
    tensors: Any
    hash: str


class ImageInputs:
    def __init__(self, llm: Any) -> None:
        self._llm = llm
        token = getattr(llm.model_config.hf_config, "image_token_id", None)
        self._place = [token] * FEWEST_TOKENS if isinstance(token, int) else []
        self._tasks = WeakValueDictionary[bytes, asyncio.Task[Processed]]()
        """So that the samples of a prompt share the work. Nothing here depends on the weights."""

    @property
    def limit(self) -> int:
        """How many images the engine takes in one prompt."""
        config = self._llm.model_config.multimodal_config
        processor = (
            config and config.get_limit_per_prompt("image") and self._llm.renderer.mm_processor
        )
        return int(processor.info.allowed_mm_limits.get("image", 0)) if processor else 0

    async def prompt(
        self, given: list[int], images: Sequence[bytes], sampled: Sequence[int] = ()
    ) -> Any:
        """The images fill the first image tokens. A stray later one stays a token."""
        ids = [*given, *sampled]
        if not images:
            self._refuse_unfilled(given)
            return tokens_input(ids)
        if len(images) > self.limit:
            raise BadImage(f"it has {len(images)} image(s), and the engine takes {self.limit}")
        processed, ranges, end = await asyncio.gather(*map(self.process, images)), [], 0
        for index, one in enumerate(processed):
            start = ids.index(one.span[0], end) if one.span[0] in ids[end:] else end
            end = start + len(one.span)
            overlong = index == len(images) - 1 and ids[end : end + 1] == one.span[-1:]
            if ids[start:end] != one.span or overlong:
                raise BadImage(f"image {index} takes {len(one.span)} tokens, which its ids lack")
            ranges.append(PlaceholderRange(start, end - start, one.is_embed))
        self._refuse_unfilled(given[end:])
        tensors = MultiModalKwargsItems({"image": [one.tensors for one in processed]})
        return mm_input(ids, tensors, {"image": [one.hash for one in processed]}, {"image": ranges})

    async def process(self, image: bytes) -> Processed:
        if not (task := self._tasks.get(image)):
            task = self._tasks[image] = asyncio.create_task(self._process(image))
        return await asyncio.shield(task)

    def _refuse_unfilled(self, ids: list[int]) -> None:
        """The model would answer without seeing the image, and nothing would show it."""
        places = (ids[at : at + FEWEST_TOKENS] for at in range(len(ids)))
        if self._place and self._place[0] in ids and self._place in places:
            raise BadImage("its ids have the tokens of an image that was not given with them")

    async def _process(self, image: bytes) -> Processed:
        renderer = self._llm.renderer
        text = renderer.mm_processor.dummy_inputs.get_dummy_text({"image": 1})
        marks = self._llm.get_tokenizer().encode(text, add_special_tokens=False)
        try:
            data = {"image": [await asyncio.to_thread(decode, image)]}
            prompt = {"prompt_token_ids": marks, "multi_modal_data": data}
            # vLLM's cache would take it for sent, and leave it out of the request that has it.
            (alone,) = await renderer.render_cmpl_async([prompt], skip_mm_cache=True)
        except Exception as error:  # a model's processor can raise anything
            raise BadImage(f"an image cannot be processed: {describe(error)}") from error
        (place,), tokens = alone["mm_placeholders"]["image"], alone["prompt_token_ids"]
        runs = place.extract_embeds_range()
        start, end = runs[0][0], runs[-1][1] + 1
        is_embed = place.is_embed[start - place.offset : end - place.offset] if runs[1:] else None
        (tensors,), (name,) = alone["mm_kwargs"]["image"], alone["mm_hashes"]["image"]
        return Processed(tokens, tokens[start:end], is_embed, tensors, name)
