"""BF16 matrix products on a CPU that has no BF16 instructions, where torch's own are very slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

PRODUCTS = {functional.linear, torch._grouped_mm}


class ThroughFloat32(TorchFunctionMode):
    """The same arithmetic: BF16 operands, sums in FP32, and a result rounded to BF16."""

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in PRODUCTS or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        widened = [
            arg.float() if getattr(arg, "dtype", None) == torch.bfloat16 else arg for arg in args
        ]
        return function(*widened, **kwargs or {}).bfloat16()


def fast_products(device: torch.device) -> AbstractContextManager[Any]:
    emulated = device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return ThroughFloat32() if emulated else nullcontext()
