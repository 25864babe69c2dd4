"""Repairs of vLLM 0.32 on a CPU, in each worker. Each names the fault that it works around."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms import current_platform

from fleet.heap import LARGE_BYTES, keep_heap
from fleet.models import matmul

ACTIVATION_BYTES = 256 << 20


def leave_linear_layers_unpacked() -> None:
    """vLLM packs a linear layer's weights for its CPU kernel, in memory that Python cannot read.

    No check could see them there, and a tied output head would keep its first weights for ever.
    Where oneDNN has no BF16, vLLM calls torch's own product, which is several times slower.
    """

    def dispatch(layer: Any, remove_weight: bool) -> None:
        if layer.weight.ndim != 2:
            return _pack_convolution(layer, partial(stock, layer, remove_weight))
        emulated = matmul.is_emulated(torch.device("cpu"))
        layer.cpu_linear = matmul.linear if emulated else torch.nn.functional.linear

    stock = layer_utils.dispatch_cpu_unquantized_gemm
    layer_utils.dispatch_cpu_unquantized_gemm = wraps(stock)(dispatch)


def _pack_convolution(layer: Any, pack: Callable[[], None]) -> None:
    """With AVX-512's BF16, vLLM packs the parameter, and sets a new plain copy aside at each load.

    Mamba 2 goes on reading the parameter's first memory, which no reload would then write. So the
    plain copy stays there.
    """
    plain = getattr(layer, "_cpu_unpacked_conv_weight", layer.weight.data.flatten(1))
    pack()
    if hasattr(layer, "_cpu_unpacked_conv_weight"):
        layer._cpu_unpacked_conv_weight = plain.copy_(layer._cpu_unpacked_conv_weight)


def rotate_heads_as_rows() -> None:
    """vLLM's rotary kernel for CPUs is right only if all of a token's heads are one row.

    Latent attention gives it a query with a dimension for the heads, and it rotates that wrongly.
    """

    def forward(self: Any, positions: Any, query: torch.Tensor, key: Any = None) -> Any:
        if query.ndim < 3 or positions.ndim > 1:
            return stock(self, positions, query, key)
        given = query, key
        rows = stock(self, positions, *(t if t is None else t.flatten(1).clone() for t in given))
        pairs = zip(given, rows, strict=True)
        return tuple(t if t is None else row.view_as(t) for t, row in pairs)

    stock = RotaryEmbedding.forward_cpu
    RotaryEmbedding.forward_cpu = wraps(stock)(forward)


def count_logits_quickly(runner: Any) -> None:
    """At each step vLLM counts every row's NaNs, and the logprobs above the sampled one.

    On a CPU torch first widens each comparison to an integer, in a tenth of a small model's time.
    """
    if not _is_v1_on_a_cpu(runner):
        return
    sampler: Any = import_module("vllm.v1.sample.sampler")
    v1: Any = import_module("vllm.v1.worker.gpu_model_runner")

    def ranks(logprobs: torch.Tensor, sampled: torch.Tensor) -> torch.Tensor:
        rows = zip(logprobs.float().numpy(), sampled.float().numpy(), strict=True)
        return torch.tensor([np.count_nonzero(row >= own) for row, own in rows], dtype=torch.int64)

    def nans(logits: torch.Tensor) -> Any:
        has_any = logits.numel() and logits.amax().isnan()
        return stock(logits) if has_any else torch.zeros(len(logits), dtype=torch.int32)

    stock = v1.count_nans_per_row
    v1.count_nans_per_row = wraps(stock)(nans)
    sampler.batched_count_greater_than = ranks


def reuse_activation_memory() -> None:
    """Where activations happen to lie at the heap's end, glibc returns them after every layer.

    Such an engine is slower by a tenth or more, for as long as it lives.
    """
    if current_platform.is_cpu():
        keep_heap(ACTIVATION_BYTES)


def isa() -> str:
    """The instructions that this CPU has, by which its kernels lay out the experts."""
    return str(sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True))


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
    if not _is_v1_on_a_cpu(runner):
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


def _is_v1_on_a_cpu(runner: Any) -> bool:
    """vLLM 0.36 has only the V2 runner."""
    return runner.device.type == "cpu" and hasattr(runner, "discard_request_mask")
