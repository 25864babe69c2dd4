"""The trainer's own logprobs, which the canary is held to."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fleet.errors import PublishRejected, describe

Reference = Callable[[list[list[int]]], Iterable[Iterable[float]]]
"""For each list of token ids, the raw logprob of every token after the first."""


def ask(reference: Reference, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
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
    import torch

    from fleet.matmul import fast_products

    if not isinstance(weights, torch.nn.Module):
        return None
    # DDP's forward would wait for its other ranks, and a compiled one would compile again.
    while isinstance(
        weights, torch.nn.parallel.DistributedDataParallel | torch._dynamo.OptimizedModule
    ):
        (weights,) = weights.children()

    @torch.no_grad()
    def score(sequences: list[list[int]]) -> list[list[float]]:
        device = next(weights.parameters()).device
        rows = [torch.tensor(sequence, device=device) for sequence in sequences]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # causal: needs no mask
        training = [module for module in weights.modules() if module.training]
        try:
            weights.eval()
            with fast_products(device):
                output = weights(ids)
        finally:
            for module in training:
                module.training = True
        return [
            (
                -torch.nn.functional.cross_entropy(
                    logits[: len(row) - 1].float(), row[1:], reduction="none"
                )
            ).tolist()
            for logits, row in zip(getattr(output, "logits", output), rows, strict=True)
        ]

    return score
