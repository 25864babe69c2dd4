"""Images in the forward pass of any vision-language model of transformers."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from fleet.models.vision import Vision

TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
"""They mark the images' tokens, for positions in two dimensions or for attention both ways."""
GRID = "image_grid_thw"


@contextmanager
def with_images(
    model: Any, vision: "Vision", ids: Tensor, images: Sequence[Sequence[bytes]]
) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """The ids and the keyword arguments for one call of `model`, to be made inside the block.

    `ids` is a padded batch of expanded prompts, and `images` has each row's. They fill the row's
    first image tokens. A later one was sampled, and is an ordinary token, as it is in vLLM.
    """
    if not (in_order := [*chain(*images)]):
        yield ids, {}
        return
    inputs = {image: vision.inputs([image]) for image in dict.fromkeys(in_order)}
    sizes = {image: int((one["input_ids"] == vision.token).sum()) for image, one in inputs.items()}
    needed = ids.new_tensor([sum(sizes[image] for image in row) for row in images])
    marked = ids == vision.token
    if (marked.sum(1) < needed).any():
        raise ValueError("a sequence has fewer image tokens than its images need")
    filled = marked & (marked.cumsum(1) <= needed[:, None])

    first = inputs[in_order[0]]
    arguments: dict[str, Any] = {name: filled.long() for name in TOKEN_TYPES if name in first}
    if GRID in first:
        arguments[GRID] = torch.cat([inputs[image][GRID] for image in in_order]).to(ids.device)
    arguments["mm_encoder_outputs"] = {"image": _Features(model, inputs, in_order)}

    # The model would take a sampled image token for a placeholder, so only its embedding sees it.
    sampled = marked & ~filled

    def reveal(_: Any, args: tuple[Tensor]) -> tuple[Tensor] | None:
        return (args[0].masked_fill(sampled, vision.token),) if args[0].shape == ids.shape else None

    with model.get_input_embeddings().register_forward_pre_hook(reveal):
        yield ids.masked_fill(sampled, int(vision.token == 0)), arguments


class _Features:
    """The vision tower's output, from one run for each distinct image.

    It is computed when the model reads it, since only then has FSDP gathered the tower.
    """

    def __init__(
        self, model: Any, inputs: Mapping[bytes, Mapping[str, Any]], in_order: Sequence[bytes]
    ) -> None:
        self._model, self._inputs, self._in_order = model, inputs, in_order

    @property
    def pooler_output(self) -> Any:
        return _joined([output.pooler_output for output in self._outputs])

    @property
    def last_hidden_state(self) -> Any:
        return _joined([output.last_hidden_state for output in self._outputs])

    @property
    def deepstack_features(self) -> list[Any]:
        by_layer = zip(*(output.deepstack_features for output in self._outputs), strict=True)
        return [*map(_joined, by_layer)]

    def to_tuple(self) -> tuple[Any]:
        """Newer versions of transformers put it in the model's output, and call this."""
        return (self.pooler_output,)

    @cached_property
    def _outputs(self) -> list[Any]:
        *_, owner = (part for part in self._model.modules() if hasattr(part, "get_image_features"))
        taken = inspect.signature(owner.get_image_features).parameters
        like = owner.get_input_embeddings().weight

        def placed(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.to(like.device, like.dtype if value.is_floating_point() else None)

        outputs = {
            image: owner.get_image_features(
                **{name: placed(value) for name, value in one.items() if name in taken},
                return_dict=True,
            )
            for image, one in self._inputs.items()
        }
        return [outputs[image] for image in self._in_order]


def _joined(parts: Sequence[Any]) -> Any:
    """Some families stack their images' features, and others list them."""
    return torch.cat([*parts]) if isinstance(parts[0], Tensor) else [*chain(*parts)]
