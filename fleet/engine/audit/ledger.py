"""Whether a load consumed each tensor exactly once, with the bytes that the trainer sent.

vLLM reports success when a tensor is dropped or doubled, and what `load_weights` returns names
parameters, not their shards. So the ledger watches what torch really reads.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from fleet.sync.digests import Digests, digest
from fleet.sync.threads import map_in_runs

_READS_INTO_PYTHON = {torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.__setitem__}


class Ledger(TorchFunctionMode):
    """Enter it around every part of the load. Each tensor needs a storage of its own."""

    def __init__(self, digests: Digests) -> None:
        super().__init__()
        self._digests = digests
        self._names: dict[int, str] = {}
        self._corrupt: list[str] = []
        self._consumed: set[str] = set()
        self._copies: set[tuple[Any, ...]] = set()
        self._doubled: dict[str, None] = {}

    def receive(
        self, tensors: Iterable[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """It never raises: an exception in one rank would cost the whole engine."""
        for name, tensor, found in map_in_runs(_with_digest, tensors, lambda item: item[1].nbytes):
            if found != self._digests[name]:
                self._corrupt.append(name)
            if tensor.numel():
                self._names[_storage(tensor)] = name
            else:
                self._consumed.add(name)
            yield name, tensor

    def unread(self) -> list[str]:
        return [name for name in self._digests if name not in self._consumed]

    def faults(self, optional: Callable[[str], bool]) -> list[tuple[str, str]]:
        """Each failed check, and what it found."""
        dropped = [name for name in self.unread() if not optional(name)]
        return [
            (check, f"{names[0]} {problem}" + f" (and {len(names) - 1:,} more)" * (len(names) > 1))
            for check, names, problem in (
                ("digests", self._corrupt, "differs from what was sent"),
                ("ledger", dropped, "was never consumed"),
                ("ledger", list(self._doubled), "was consumed twice"),
            )
            if names
        ]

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

    def _consume(self, arguments: Iterable[Any], unless: int | None) -> None:
        for argument in arguments:
            if isinstance(argument, list | tuple):
                self._consume(argument, unless)
            elif (name := self._name_of(argument)) and _storage(argument) != unless:
                self._consumed.add(name)

    def _note_copy(self, target: torch.Tensor, source: Any) -> None:
        # Under a dispatch mode, vLLM is only rehearsing a loader to count what it would copy.
        if (name := self._name_of(source)) and not torch._C._len_torch_dispatch_stack():
            # The weak reference stops a later storage from taking this one's identity.
            place = StorageWeakRef(target.untyped_storage()), target.storage_offset()
            if (copy := (name, source.storage_offset(), place)) in self._copies and source.numel():
                self._doubled[name] = None
            self._copies.add(copy)

    def _name_of(self, value: Any) -> str | None:
        return self._names.get(_storage(value)) if isinstance(value, torch.Tensor) else None


def _with_digest(named: tuple[str, torch.Tensor]) -> tuple[str, torch.Tensor, int]:
    """Hashing the next tensors also pages them in, while this one loads."""
    name, tensor = named
    return name, tensor, digest(tensor.view(-1).view(torch.uint8).numpy())


def _storage(tensor: torch.Tensor) -> int:
    """0 for a tensor without one, such as a CPU kernel's packed weights."""
    return tensor.untyped_storage().data_ptr() if torch._C._has_storage(tensor) else 0
