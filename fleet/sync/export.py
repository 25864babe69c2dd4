"""Turn whatever a trainer publishes into exactly the manifest's tensors, or refuse it."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fleet.errors import FleetError, PublishRejected, describe
from fleet.models.frozen import frozen_among
from fleet.models.sources import config_defaults
from fleet.profiles import PROFILES, Naming, Profile
from fleet.sync.adapter import is_factor, manifest_of
from fleet.sync.checklist import Checklist, wire_dtype
from fleet.sync.checkpoint import NamedTensors, read_checkpoint, read_headers
from fleet.sync.lacking import Lacking
from fleet.sync.manifest import Box, Entry, Manifest, layer_order, whole
from fleet.sync.modules import WRAPPERS, Adapted, tensors_of

Weights = torch.nn.Module | Mapping[str, torch.Tensor] | NamedTensors | str | os.PathLike[str]


class Part(NamedTuple):
    """What one trainer rank holds of one of the checkpoint's tensors."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    box: Box
    tensor: torch.Tensor
    alias: str | None = None
    """The name that the model ties to this one, if its values are only here to be compared."""

    @classmethod
    def all_of(cls, name: str, tensor: torch.Tensor) -> "Part":
        return cls(name, tuple(tensor.shape), whole(tensor.shape), tensor)


class Exporter:
    def __init__(
        self,
        folder: Path,
        profile: Profile = PROFILES["bf16"],
        frozen: Sequence[str] = (),
        *,
        trust_remote_code: bool = False,
        found_at: float = math.inf,
    ) -> None:
        """`frozen` has the patterns of `weights.frozen`, and `found_at` is the Model's."""
        stored = dict(read_headers(folder))
        own = profile.naming(folder, stored.keys())
        self._naming = naming = own or _default_naming(folder, trust_remote_code)
        self.tied = naming.tied
        self.manifest: Manifest = {}
        entries: dict[Entry, Entry] = {}  # like tensors share one
        for name in sorted(stored, key=layer_order):
            if naming.is_weight(name) and name not in naming.tied:
                shape, dtype = stored[name]
                wire = torch.float32 if name in naming.fp32 else wire_dtype(dtype, shape)
                entry = Entry(str(wire).removeprefix("torch."), wire.itemsize, shape)
                self.manifest[name] = entries.setdefault(entry, entry)
        named = frozen_among(stored, frozen)
        self._lacking = Lacking(folder, self.manifest, named, naming, found_at)
        self._vocabulary = _vocabulary_of(folder)
        self._modules: dict[str, str] = {}
        self._checked_base: list[tuple[str, torch.Size, torch.dtype]] = []

    def export(self, weights: Weights, manifest: Manifest) -> Iterator[Part]:
        """Of weights that one process holds. They are whole only if this ends normally.

        An adapter needs a manifest that has it.
        """
        given = tensors_of(weights)
        if isinstance(given, str | os.PathLike):
            given = dict(read_checkpoint(Path(given).expanduser()))
        borrowed = not isinstance(given, dict | Adapted)  # others may refill their tensors
        parts = (Part.all_of(*item) for item in self.renamed(named_tensors(given), borrowed))
        yield from self.untied(self._completed(self.packed(parts), manifest), borrowed)

    def adapter_of(self, weights: Any, *, alone: bool) -> Manifest:
        """Of what `tensors_of` gives, if it has one. With `alone`, it is then all that is left."""
        if not (isinstance(weights, Adapted) and weights.factors):
            if alone:
                raise PublishRejected("adapter_only=True needs a PEFT model with an active adapter")
            return {}
        weights.rename_adapter(self._module_name)
        if alone:
            self._check_base(weights.drop_base())
        return manifest_of(weights.factors)

    def renamed(self, tensors: NamedTensors, borrowed: bool) -> Iterator[tuple[str, torch.Tensor]]:
        """The base weights under the checkpoint's names, and an adapter's under their own."""
        for factors, run in groupby(tensors, key=lambda item: is_factor(item[0])):
            if factors:
                yield from run
            else:
                stored = self._naming.to_checkpoint(run, borrowed=borrowed)
                yield from (item for item in stored if self._naming.is_weight(item[0]))

    def packed(self, parts: Iterable[Part]) -> Iterator[Part]:
        """In the checkpoint's format, which may have fewer columns."""
        for part in parts:
            for name, tensor in self._naming.pack(part.name, part.tensor):
                if tensor is part.tensor:
                    yield part
                    continue
                ratio = part.tensor.shape[-1] // tensor.shape[-1]
                box = (*part.box[:-1], (part.box[-1][0] // ratio, part.box[-1][1] // ratio))
                yield Part(name, (*part.shape[:-1], part.shape[-1] // ratio), box, tensor)

    def ticked(self, renamed: NamedTensors, manifest: Manifest) -> Checklist:
        """Checks names, shapes and dtypes, and reads no values."""
        checklist = self._checklist(manifest)
        for part in self.packed(_without_rows(*item) for item in renamed):
            checklist.tick(part.name, part.shape, part.tensor.dtype)
        return checklist

    def from_checkpoint(self, names: Sequence[str]) -> Iterator[Part]:
        return (Part.all_of(*item) for item in self._lacking.read(names))

    def untied(self, parts: Iterable[Part], borrowed: bool) -> Iterator[Part]:
        """Of tensors that are tied, the first is sent, and the others are compared with it.

        One that is the very same memory is not even read.
        """
        sources, firsts = set(self.tied.values()), dict[str, Part]()
        for part in parts:
            if (source := self.tied.get(part.name, part.name)) not in sources:
                yield part
            elif (first := firsts.setdefault(source, part)) is part:
                yield part._replace(name=source)
            elif borrowed or not _is_same_memory(first.tensor, part.tensor):
                alias = first.name if part.name == source else part.name
                yield part._replace(name=source, alias=alias)

    def _module_name(self, module: str, shape: torch.Size) -> str:
        """The checkpoint's, since vLLM maps an adapter's names as it does those."""
        if module not in self._modules:
            own = f"{module}.weight", torch.empty(shape, device="meta")
            stored = dict(self._naming.to_checkpoint([own], borrowed=False))
            if any(map(self._naming.is_optional, stored)):
                raise PublishRejected(
                    f"replicas cannot serve the adapter of {module}: only the language model can "
                    "have one. Leave it out of target_modules, or name it in exclude_modules"
                )
            name = next(iter(stored)).removesuffix(".weight") if len(stored) == 1 else module
            # vLLM adds no prefix to an adapter's names, as it does to a base model's checkpoint.
            self._modules[module] = module if module.endswith(f".{name}") else name
        return self._modules[module]

    def _check_base(self, base: dict[str, torch.Tensor]) -> None:
        """That the adapter was made for a model of the checkpoint's shape. It reads no values."""
        headers = [(name, t.shape, t.dtype) for name, t in named_tensors(base, sharded=True)]
        if headers != self._checked_base:
            empty = ((n, torch.empty(s, dtype=dtype, device="meta")) for n, s, dtype in headers)
            self.ticked(self.renamed(empty, borrowed=False), self.manifest).finish()
            self._checked_base = headers

    def _completed(self, parts: Iterable[Part], manifest: Manifest) -> Iterator[Part]:
        checklist = self._checklist(manifest)
        for part in parts:
            checklist.tick(part.name, part.shape, part.tensor.dtype)
            yield part
        yield from self.from_checkpoint(checklist.finish())

    def _checklist(self, manifest: Manifest) -> Checklist:
        return Checklist(manifest, self.tied, self._vocabulary, self._lacking.excused)


def named_tensors(given: Any, *, sharded: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
    items = given
    if isinstance(given, Mapping):
        items = ((name, given[name]) for name in sorted(given, key=layer_order))
    for name, tensor in items:
        if not isinstance(tensor, torch.Tensor):
            raise PublishRejected(f"{name} is a {type(tensor).__name__}, not a tensor")
        if hasattr(tensor, "full_tensor") and not sharded:
            raise PublishRejected(
                f"{name} is sharded: publish a module or a mapping, on every rank"
            )
        yield WRAPPERS.sub("", name), tensor.detach()


@contextmanager
def reading() -> Iterator[None]:
    """Around what may fail in the trainer's iterator, in a file or in a conversion."""
    try:
        yield
    except FleetError:
        raise
    except Exception as error:
        raise PublishRejected(f"cannot read the weights: {describe(error)}") from error


def _default_naming(folder: Path, trust_remote_code: bool) -> Naming:
    from fleet.sync.naming import naming_of  # slow to import

    return naming_of(folder, trust_remote_code)


def _vocabulary_of(folder: Path) -> int | None:
    file = folder / "config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    text = config.get("text_config") or config
    size: int | None = (config_defaults(text.get("model_type", "")) | text).get("vocab_size")
    return size


def _without_rows(name: str, tensor: torch.Tensor) -> Part:
    """Enough to learn the names, shapes and dtypes that packing would give."""
    shape = (0, *tensor.shape[1:]) if tensor.ndim > 1 else tensor.shape
    return Part(name, tuple(tensor.shape), whole(shape), torch.zeros(shape, dtype=tensor.dtype))


def _is_same_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    one, other = ((t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (first, second))
    return one == other
