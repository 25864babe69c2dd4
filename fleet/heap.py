"""The C library's heap, which keeps what a process frees."""

import ctypes


def trim_heap() -> None:
    """Return freed memory to the system."""
    ctypes.CDLL(None).malloc_trim(0)
