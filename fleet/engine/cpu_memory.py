"""Let each layer of a reload on a CPU reuse the memory of the one before, as it does on a GPU.

vLLM builds every layer in fresh tensors. glibc maps each large one anew and unmaps it when it is
freed, so half of a reload would go on page faults.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

LARGE_BYTES = 32 << 20  # glibc reuses what is smaller


class Recycler(TorchFunctionMode):
    """The memory of a tensor made within it is kept, once unused, for the next of that size."""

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
