"""Problems that stay on disk until they are asked for, so that a dataset may exceed memory."""

import mmap
import pickle
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from tempfile import TemporaryFile, gettempdir
from typing import IO, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fleet.errors import ConfigError
from fleet.recipes.data.images import RowImage
from fleet.recipes.data.problems import Problem

BATCH_ROWS = 1024
# A row is one value, since a column's type may vary from row to row, as in 7 and "7".
SCHEMA = pa.schema({"problem": pa.large_binary()})


class Lazy(Sequence[Problem]):
    @abstractmethod
    def _get(self, index: int) -> Problem: ...

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> list[Problem]: ...
    def __getitem__(self, index: int | slice) -> Problem | list[Problem]:
        if isinstance(index, slice):
            return list(map(self._get, range(len(self))[index]))
        return self._get(index)

    def __iter__(self) -> Iterator[Problem]:
        return map(self._get, range(len(self)))


class Stored(Lazy):
    """In a memory-mapped Arrow file that has no name, and so ends with the process.

    The images that rows held are in a second such file, so that reading a row reads none of them.
    """

    def __init__(self, problems: Iterable[Problem]) -> None:
        try:
            with TemporaryFile() as file, TemporaryFile() as images:
                images.write(b"\0")  # an empty file cannot be mapped
                pickles = (_pickled(problem, images) for problem in problems)
                with pa.ipc.new_stream(file, SCHEMA) as writer:
                    while batch := list(islice(pickles, BATCH_ROWS)):
                        writer.write_batch(pa.record_batch([batch], schema=SCHEMA))
                mapped, self._images = _mapped(file), memoryview(_mapped(images))
        except OSError as error:
            raise ConfigError(
                f"cannot keep the dataset's rows in {gettempdir()}: {error.strerror}. "
                "Set TMPDIR to another folder"
            ) from None
        self._column = pa.ipc.open_stream(pa.py_buffer(mapped)).read_all().column(0)
        self.defaults: dict[str, None] = {}
        """The columns to add to a row that lacks them."""

    def __len__(self) -> int:
        return len(self._column)

    def _get(self, index: int) -> Problem:
        prompt, answer, row, place, truth, kept = pickle.loads(self._column[index].as_py())
        images = (
            one._replace(source=self._images[one.source]) if isinstance(one.source, slice) else one
            for one in kept
        )
        return Problem(prompt, answer, self.defaults | row, place, truth, tuple(images))


class Subset(Lazy):
    def __init__(self, problems: Sequence[Problem], indices: NDArray[np.intp]) -> None:
        self._problems, self._indices = problems, indices

    def __len__(self) -> int:
        return len(self._indices)

    def _get(self, index: int) -> Problem:
        return self._problems[self._indices.item(index)]


def _mapped(file: IO[bytes]) -> mmap.mmap:
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _pickled(problem: Problem, images: IO[bytes]) -> bytes:
    def put_aside(image: RowImage) -> RowImage:
        if not isinstance(image.source, bytes):
            return image
        start = images.tell()
        return image._replace(source=slice(start, start + images.write(image.source)))

    try:
        return pickle.dumps((*problem[:-1], [*map(put_aside, problem.images)]))
    except RecursionError:
        raise ConfigError(f"{problem.place}: its values are nested too deeply") from None
