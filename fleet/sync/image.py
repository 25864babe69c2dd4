"""A worker's view of an image in its node's weight store."""

import ctypes
import logging
import mmap
import os
import warnings
import weakref

import numpy as np
import torch

from fleet.sync.checksum import Sums, checksums
from fleet.sync.layout import Layout
from fleet.sync.manifest import Box, shape_of, whole, within

READ_ONLY = 8  # CU_MEMHOSTREGISTER_READ_ONLY

logger = logging.getLogger(__name__)


class MappedImage:
    """The store patches its image in place, so one mapping serves every version."""

    def __init__(self, path: str, layout: Layout) -> None:
        self.layout, self._inode = layout, os.stat(path).st_ino
        with warnings.catch_warnings(action="ignore"):  # that it is read-only: we only read it
            self.data = torch.from_numpy(np.memmap(path, np.uint8, "r", shape=layout.nbytes))

    def is_of(self, path: str, layout: Layout) -> bool:
        return layout is self.layout and os.stat(path).st_ino == self._inode

    def cell(self, name: str, number: int, box: Box) -> torch.Tensor:
        """Without a copy."""
        offset, size = self.layout.spans[number].tolist()
        dtype = getattr(torch, self.layout.manifest[name].dtype)
        return self.data[offset : offset + size].view(dtype).view(shape_of(box))

    def tensor(self, name: str) -> torch.Tensor:
        """A copy of a whole one."""
        dtype, _, shape = self.layout.manifest[name]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        for number, box in self.layout.cells(name):
            tensor[within(box, whole(shape))] = self.cell(name, number, box)
        return tensor

    def checksums(self, cells: list[int]) -> Sums:
        offsets, sizes = self.layout.spans[cells].T
        return checksums(self.data.data_ptr() + offsets, sizes, offsets)

    def pin(self, spans: list[list[int]]) -> None:
        """Let the current GPU read these spans directly, which is several times faster.

        It asks CUDA's driver, since a refusal from its runtime would fail torch's next kernel.
        """
        driver, pages = ctypes.CDLL("libcuda.so.1"), list[list[int]]()
        for offset, size in sorted(spans):
            start, stop = offset - offset % mmap.PAGESIZE, offset + size
            if pages and start <= pages[-1][1]:
                pages[-1][1] = max(pages[-1][1], stop)
            else:
                pages.append([start, stop])
        for start, stop in pages:
            address = ctypes.c_void_p(self.data.data_ptr() + start)
            if error := driver.cuMemHostRegister_v2(
                address, ctypes.c_size_t(stop - start), READ_ONLY
            ):
                logger.warning(
                    "reloads will be slower: CUDA cannot pin the store (error %d)", error
                )
                return
            weakref.finalize(self, driver.cuMemHostUnregister, address)
