"""How much memory a process takes for a while."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


def trim_heap() -> None:
    """Or reusing what this process freed earlier would count as none."""
    ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def watching_memory(pid: int | None = None) -> Iterator[list[int]]:
    """The most by which its private memory grew, sampled every 2 ms."""

    def private() -> int:
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], private() - before)

    process, done, peak = psutil.Process(pid), threading.Event(), [0]
    before = private()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
