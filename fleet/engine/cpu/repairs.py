"""Repairs of vLLM 0.32 on a CPU, in each worker. Each names the fault that it works around."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from fleet.models import matmul

LARGE_BYTES = 32 << 20  # glibc reuses what is smaller


def mend_after_load(model: torch.nn.Module, device: torch.device) -> None:
    if device.type == "cpu":
        refresh_tied_heads(model)
        speed_up_fallbacks(model, device)


def refresh_tied_heads(model: torch.nn.Module) -> None:
    """A reload processes only the layers that receive a tensor, and a tied head receives none.

    The CPU's kernel holds a packed copy of it, so the logits stay finite and go quietly wrong.
    """
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    for head in tables:
        sharing = [table for table in tables if table.weight is head.weight]
        if isinstance(head, ParallelLMHead) and len(sharing) > 1:
            head.quant_method.process_weights_after_loading(head)


def speed_up_fallbacks(model: torch.nn.Module, device: torch.device) -> None:
    """Where oneDNN has no BF16, vLLM leaves a layer its weights and calls slow torch."""
    if matmul.is_emulated(device):
        layer: Any
        for layer in model.modules():
            if hasattr(layer, "cpu_linear") and layer.weight.numel():
                layer.cpu_linear = matmul.linear


class Recycler(TorchFunctionMode):
    """Lets each layer of a reload reuse the memory of the one before, as it does on a GPU.

    vLLM builds every layer in fresh tensors. glibc maps each large one anew and unmaps it when it
    is freed, so half of a reload would go on page faults.
    """

    def __init__(self) -> None:
        super().__init__()
        self._unused: defaultdict[int, list[torch.Tensor]] = defaultdict(list)

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        for blocks in self._unused.values():  # a tensor that outlives us keeps its list alive
            blocks.clear()

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        fresh = function is torch.empty_strided or function is torch.empty_like
        if fresh and result.is_cpu and (size := result.untyped_storage().nbytes()) >= LARGE_BYTES:
            result.set_(self._borrow(size), 0, result.shape, result.stride())
        return result

    def _borrow(self, size: int) -> torch.UntypedStorage:
        """A new storage each time, since the ledger tells places apart by their storage."""
        unused = self._unused[size]
        block = unused.pop() if unused else torch.empty(size, dtype=torch.uint8, device="cpu")
        loan = block.numpy()
        weakref.finalize(loan, unused.append, block)
        return torch.from_numpy(loan).untyped_storage()


def recycling(device: torch.device) -> AbstractContextManager[Any]:
    return Recycler() if device.type == "cpu" else nullcontext()


class Spare(torch.Generator):
    """A generator for samples that are thrown away."""

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> "Spare":
        return self


def spare_generators_in_prefill(runner: Any) -> None:
    """Makes a seed draw the same noise, however its prompt is cut into chunks.

    vLLM samples after every chunk of a prompt, and rewinds the request's generator for all but the
    last. A CPU's generator cannot be rewound, and the attempt ends the engine.
    """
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
