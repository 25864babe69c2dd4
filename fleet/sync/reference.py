"""The trainer's own logprobs, which the canary is held to."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from fleet.errors import PublishRejected, describe
from fleet.models.matmul import fast_products

BF16_ROUNDING = 2**-8

Reference = Callable[[list[list[int]]], Iterable[Iterable[float]]]
"""For each list of token ids, the raw logprob of every token after the first."""
Scorer = Callable[[Sequence[Sequence[int]], bool], list[list[float]]]
"""`ask`, with its reference given."""


def ask(
    reference: Reference, sequences: Sequence[Sequence[int]], jittered: bool = False
) -> list[list[float]]:
    """Only a module's rounding can be disturbed. A function is simply asked again."""
    if jittered and isinstance(reference, ModuleReference):
        reference = reference.jittered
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
    return scores


def of_weights(weights: Any) -> Reference | None:
    """A module is its own reference."""
    return ModuleReference(weights) if isinstance(weights, torch.nn.Module) else None


class ModuleReference:
    def __init__(self, module: torch.nn.Module) -> None:
        # DDP's forward would wait for its other ranks, and a compiled one would compile again.
        while isinstance(
            module, torch.nn.parallel.DistributedDataParallel | torch._dynamo.OptimizedModule
        ):
            (module,) = module.children()
        self._module, self._device = module, next(module.parameters()).device

    @torch.no_grad()
    def __call__(self, sequences: list[list[int]]) -> list[list[float]]:
        rows = [torch.tensor(sequence, device=self._device) for sequence in sequences]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # causal: needs no mask
        training = [module for module in self._module.modules() if module.training]
        try:
            self._module.eval()
            with fast_products(self._device):
                output = self._module(ids)
        finally:
            for module in training:
                module.training = True
        return [
            (-cross_entropy(logits[: len(row) - 1].float(), row[1:], reduction="none")).tolist()
            for logits, row in zip(getattr(output, "logits", output), rows, strict=True)
        ]

    def jittered(self, sequences: list[list[int]]) -> list[list[float]]:
        """With each linear layer's output moved by as much as another kernel might round it."""
        generator = torch.Generator(self._device).manual_seed(0)  # the trainer's is left alone

        def jitter(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            noise = torch.randn(output.shape, generator=generator, device=output.device)
            return (output * (1 + BF16_ROUNDING * noise)).to(output.dtype)

        with ExitStack() as hooks:
            for layer in self._module.modules():
                if isinstance(layer, torch.nn.Linear):
                    hooks.enter_context(layer.register_forward_hook(jitter))
            return self(sequences)
