"""What a trainer may lack stays at version 0: the publish takes it from the checkpoint.

So every version is whole, and nothing after the export has to know.
"""

from collections.abc import Collection, Container, Iterator
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import torch
from xxhash import xxh3_64_intdigest

from fleet.errors import PublishRejected
from fleet.profiles import Naming
from fleet.sync.checkpoint import read_checkpoint, shards


class Lacking:
    def __init__(
        self,
        folder: Path,
        names: Collection[str],
        frozen: Container[str],
        naming: Naming,
        found_at: float,
    ) -> None:
        self._folder, self._names, self._found_at = folder, names, found_at
        self._frozen, self._naming = frozen, naming
        self._digests: dict[str, int] = {}

    def excused(self, missing: Collection[str]) -> set[str]:
        """The frozen ones, and optional parts that are missing whole. Half a tower is a mistake."""
        absent = set(missing)
        excused = {name for name in absent if name in self._frozen}
        for part in self._optional_parts if absent - excused else ():
            if part <= absent:
                excused |= part
        return excused

    def read(self, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Refuses what may not be version 0's, as when a trainer saves over the checkpoint."""
        unread = set(names)
        # A file's time decides only until there is a digest, since it may be saved unchanged.
        sound = unread <= self._digests.keys() or all(
            file.stat().st_mtime <= self._found_at for file in shards(self._folder)
        )
        for name, tensor in read_checkpoint(self._folder, set(names)) if names and sound else ():
            digest = xxh3_64_intdigest(tensor.reshape(-1).view(torch.uint8).numpy().data)
            if self._digests.setdefault(name, digest) == digest:
                unread.remove(name)
                yield name, tensor
        if unread:
            raise PublishRejected(
                f"the trainer lacks {min(unread)}, and {self._folder} no longer holds version 0's"
            )

    @cached_property
    def _optional_parts(self) -> list[set[str]]:
        """The tensors of each largest module in which all are optional."""
        optional = set(filter(self._naming.is_optional, self._names))
        required = {path for name in self._names if name not in optional for path in _paths(name)}
        parts: dict[str, set[str]] = {}
        for name in optional:
            path = next((path for path in _paths(name) if path not in required), name)
            parts.setdefault(path, set()).add(name)
        return [*parts.values()]


def _paths(name: str) -> Iterator[str]:
    return accumulate(f"{part}." for part in name.split("."))
