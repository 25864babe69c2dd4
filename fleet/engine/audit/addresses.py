"""A captured graph holds addresses, so a reload must leave every tensor where it was."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import cache
from logging import Logger
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

_CODE = type | ModuleType | FunctionType | MethodType
_OPAQUE = str | bytes | int | float | Enum | Logger | _CODE | None

# The compiler's state holds fake tensors, which have no address, and leads on to every global of
# the process. The tensors that a compiled graph reads are its module's, and are found there.
_COMPILER = re.compile(
    r"torch\.(_dynamo|_functorch|_guards|_inductor|_subclasses|fx)\.|vllm\.compilation\."
)

# torch's own bookkeeping, and attention's host-side copies of its scales, which are read by value.
_NOT_CAPTURED = {*vars(torch.nn.Module()), "_k_scale_cpu", "_v_scale_cpu"}

Place = tuple[str, str]
"""A module's name, and the path from that module to a tensor."""


class AddressWatch:
    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._before: dict[Place, torch.Tensor] = {}
        self._stand_ins: dict[Place, torch.Tensor] = {}
        self.tensors = reachable_tensors(model, device)
        """As they were at the last call."""

    def before_load(self) -> None:
        # Holding the tensors stops the allocator from giving a replacement the same address.
        self.tensors = reachable_tensors(self._model, self._device)
        self._before = self.tensors | self._stand_ins

    def after_load(self) -> Iterator[tuple[Place, str]]:
        before, self._before, self._stand_ins = self._before, {}, {}
        self.tensors = after = reachable_tensors(self._model, self._device)
        held = set(map(_address, after.values()))
        for place, old in before.items():
            new = after.get(place)
            if new is not None and _address(new) == _address(old):
                continue
            if _address(old) not in held:
                yield place, "was released" if new is None else "moved to a new address"
            elif new is not None and not _same_bytes(new, old):
                yield place, "moved to a new address, and the old one holds other values"
            else:
                # Upstream points some kernels at a copy of a parameter that it refreshes in place.
                # A graph still reads the parameter, so that is what the next reload must keep.
                self._stand_ins[place] = old


def reachable_tensors(model: torch.nn.Module, device: torch.device) -> dict[Place, torch.Tensor]:
    """Every tensor on the device that the modules hold, through attributes and containers."""
    queue = deque((name, "", module) for name, module in model.named_modules())
    seen = {id(module) for _, _, module in queue}
    found = {}
    while queue:
        module, path, owner = queue.popleft()
        for step, value in _contents(owner):
            if isinstance(value, torch.Tensor):
                dense = value.layout == torch.strided  # no other has one address
                if dense and value.device.type == device.type and value.numel():
                    # A view of its own, since `.data = ...` would repoint the original.
                    found[module, f"{path}{step}".lstrip(".")] = value.detach()
            elif id(value) not in seen:
                seen.add(id(value))
                queue.append((module, f"{path}{step}", value))
    return found


@cache
def _is_opaque(kind: Any) -> bool:
    return issubclass(kind, _OPAQUE) or bool(_COMPILER.match(f"{kind.__module__}."))


def _contents(owner: Any) -> list[tuple[str, Any]]:
    """Those that may be, or may hold, a tensor."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(owner, dict | list | tuple | deque):
        form, items = "[{!r}]", owner.items() if isinstance(owner, dict) else enumerate(owner)
    else:
        attributes = dict(getattr(owner, "__dict__", {}))
        for name in getattr(type(owner), "__slots__", ()):
            attributes[name] = getattr(owner, name, None)
        if isinstance(owner, torch.nn.Module):
            attributes |= attributes.pop("_parameters") | attributes.pop("_buffers")
            attributes = {
                name: attributes[name] for name in attributes if name not in _NOT_CAPTURED
            }
        form, items = ".{}", attributes.items()
    return [(form.format(key), value) for key, value in items if not _is_opaque(type(value))]  # type: ignore[arg-type]


def _address(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _same_bytes(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = (t.contiguous().view(-1).view(torch.uint8) for t in (first, second))
    return first.equal(second)
