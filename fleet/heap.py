"""The C library's heap, which keeps some of what a process frees."""

import ctypes

LARGE_BYTES = 32 << 20  # glibc can reuse only what is smaller
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def trim_heap() -> None:
    """Return freed memory to the system."""
    ctypes.CDLL(None).malloc_trim(0)


def keep_heap(nbytes: int) -> None:
    """From now on, keep so much freed memory at the heap's end. glibc keeps 64 MiB at most."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)  # which glibc would no longer raise by itself
    mallopt(M_TRIM_THRESHOLD, nbytes)
