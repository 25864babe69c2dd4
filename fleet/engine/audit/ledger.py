"""Whether vLLM's loaders consumed each tensor that they got whole, and only once.

vLLM reports success when a tensor is dropped or doubled, and what `load_weights` returns names
parameters, not their shards. So the ledger watches what torch really reads.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

_READS_INTO_PYTHON = {torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.__setitem__}


class Ledger(TorchFunctionMode):
    """Enter it around every part of the load. Each tensor needs a storage of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._names: dict[StorageWeakRef, str] = {}
        self._unread: dict[str, None] = {}
        self._copies: set[tuple[Any, ...]] = set()
        self._doubled: dict[str, None] = {}

    def receive(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors:
            if tensor.numel():
                self._names[StorageWeakRef(tensor.untyped_storage())] = name
                self._unread[name] = None
            yield name, tensor

    def faults(self) -> list[tuple[str, str]]:
        dropped = first_of([*self._unread], "was never consumed")
        doubled = first_of([*self._doubled], "was consumed twice")
        return [("ledger", fault) for fault in (*dropped, *doubled)]

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.__setitem__ and args[0].is_meta:
            return result
        if function in _READS_INTO_PYTHON:
            self._consume(args, unless=None)
        elif isinstance(result, torch.Tensor) and not result.is_meta:
            self._consume(args, unless=_storage(result))  # a view reads nothing
            if function is torch.Tensor.copy_:
                self._note_copy(*args[:2])
        return result

    def _consume(self, arguments: Iterable[Any], unless: StorageWeakRef | None) -> None:
        for argument in arguments:
            if isinstance(argument, list | tuple):
                self._consume(argument, unless)
            elif (name := self._name_of(argument)) and not (
                unless and _storage(argument) == unless
            ):
                self._unread.pop(name, None)

    def _note_copy(self, target: torch.Tensor, source: Any) -> None:
        # Under a dispatch mode, vLLM is only rehearsing a loader to count what it would copy.
        if (name := self._name_of(source)) and not torch._C._len_torch_dispatch_stack():
            place = _storage(target), target.storage_offset()
            if (copy := (name, source.storage_offset(), place)) in self._copies and source.numel():
                self._doubled[name] = None
            self._copies.add(copy)

    def _name_of(self, value: Any) -> str | None:
        storage = isinstance(value, torch.Tensor) and _storage(value)
        return self._names.get(storage) if storage else None


def first_of(names: Sequence[Any], problem: str, name: Callable[[Any], str] = str) -> Iterator[str]:
    """One sentence, if there are any."""
    if names:
        yield f"{name(names[0])} {problem}" + f" (and {len(names) - 1:,} more)" * (len(names) > 1)


def _storage(tensor: torch.Tensor) -> StorageWeakRef | None:
    """A weak reference, which stops a later storage from taking this one's identity."""
    return StorageWeakRef(tensor.untyped_storage()) if torch._C._has_storage(tensor) else None
