"""The trainer's own logprobs, which the canary is held to."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from fleet.errors import PublishRejected, describe
from fleet.models.image_inputs import with_images
from fleet.models.matmul import fast_products
from fleet.models.vision import Vision

BF16_ROUNDING = 2**-8

Reference = Callable[[list[list[int]]], Iterable[Iterable[float]]]
"""For each list of token ids, the raw logprob of every token after the first."""
Scorer = Callable[[Sequence[Sequence[int]], bool, Mapping[int, bytes]], list[list[float]]]
"""`ask`, with its reference given."""


def ask(
    reference: Reference,
    sequences: Sequence[Sequence[int]],
    jittered: bool = False,
    images: Mapping[int, bytes] | None = None,
) -> list[list[float]]:
    """`images` has the image of some sequences, by their index. Only a module with a vision tower
    scores those, and otherwise their rows are empty.

    Only a module's rounding can be disturbed. A function is simply asked again.
    """
    rows, images = dict(enumerate(map(list, sequences))), images or {}
    module = reference if isinstance(reference, ModuleReference) else None
    text = {index: row for index, row in rows.items() if index not in images}
    with module.jittered() if module and jittered else nullcontext():
        scores = _scores(reference, text)
        if module and module.vision:
            seeing = partial(module, images=[[image] for image in images.values()])
            scores |= _scores(seeing, {index: rows[index] for index in images})
    return [scores.get(index, []) for index in rows]


def _scores(reference: Reference, rows: dict[int, list[int]]) -> dict[int, list[float]]:
    if not (sequences := [*rows.values()]):
        return {}
    try:
        scores = [[float(value) for value in row] for row in reference([*map(list, sequences)])]
    except Exception as error:
        raise PublishRejected(
            f"the trainer could not score the canary: {describe(error)}. "
            "Pass reference=, as a function or as False"
        ) from error
    if list(map(len, scores)) != [len(sequence) - 1 for sequence in sequences]:
        raise PublishRejected("reference= must give a logprob for every token after the first")
    if not all(math.isfinite(value) for row in scores for value in row):
        raise PublishRejected("the trainer's own logprobs are not finite")
    return dict(zip(rows, scores, strict=True))


def of_weights(weights: Any, vision: Vision | None = None) -> Reference | None:
    """A module is its own reference."""
    return ModuleReference(weights, vision) if isinstance(weights, torch.nn.Module) else None


class ModuleReference:
    def __init__(self, module: torch.nn.Module, vision: Vision | None) -> None:
        # DDP's forward would wait for its other ranks, and a compiled one would compile again.
        while isinstance(
            module, torch.nn.parallel.DistributedDataParallel | torch._dynamo.OptimizedModule
        ):
            (module,) = module.children()
        self._module, self._device = module, next(module.parameters()).device
        self.vision = vision if hasattr(getattr(module, "config", None), "vision_config") else None
        """None for a trainer that holds only the language model."""

    @torch.no_grad()
    def __call__(
        self, sequences: list[list[int]], images: Sequence[Sequence[bytes]] = ()
    ) -> list[list[float]]:
        rows = [torch.tensor(sequence, device=self._device) for sequence in sequences]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # causal: needs no mask
        training = [module for module in self._module.modules() if module.training]
        try:
            self._module.eval()
            with fast_products(self._device), self._inputs(ids, images) as (ids, others):
                output = self._module(ids, **others)
        finally:
            for module in training:
                module.training = True
        return [
            (-cross_entropy(logits[: len(row) - 1].float(), row[1:], reduction="none")).tolist()
            for logits, row in zip(getattr(output, "logits", output), rows, strict=True)
        ]

    def _inputs(self, ids: torch.Tensor, images: Sequence[Sequence[bytes]]) -> Any:
        if self.vision and images:
            return with_images(self._module, self.vision, ids, images)
        return nullcontext((ids, {}))

    @contextmanager
    def jittered(self) -> Iterator[None]:
        """Each linear layer's output is moved by as much as another kernel might round it."""
        generator = torch.Generator(self._device).manual_seed(0)  # the trainer's is left alone

        def jitter(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            noise = torch.randn(output.shape, generator=generator, device=output.device)
            return (output * (1 + BF16_ROUNDING * noise)).to(output.dtype)

        with ExitStack() as hooks:
            for layer in self._module.modules():
                if isinstance(layer, torch.nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(jitter))
            yield
