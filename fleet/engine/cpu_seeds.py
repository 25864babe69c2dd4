"""Seeded sampling under chunked prefill, on a CPU.

vLLM samples after every chunk of a prompt, and rewinds the request's generator for all but the
last. A CPU's generator cannot be rewound, and the attempt ends the engine.
"""

from typing import Any

import torch


class Spare(torch.Generator):
    """For samples that are thrown away."""

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> "Spare":
        return self


def spare_generators_in_prefill(runner: Any) -> None:
    """So a seed draws the same noise however its prompt is cut."""
    if runner.device.type != "cpu" or not hasattr(runner, "discard_request_mask"):  # V1's alone
        return
    sample_tokens, spare = runner.sample_tokens, Spare()

    def sample_with_spares(*args: Any) -> Any:
        generators, discarded = runner.input_batch.generators, runner.discard_request_mask.np
        set_aside = {row: generator for row, generator in generators.items() if discarded[row]}
        generators.update(dict.fromkeys(set_aside, spare))
        try:
            return sample_tokens(*args)
        finally:
            generators.update(set_aside)

    runner.sample_tokens = sample_with_spares
