"""Work on a stream of bytes in several threads, within bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

CORES = min(64, len(os.sched_getaffinity(0)))  # more would only wait for memory

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(function: Callable[[T], R], items: Iterable[T], ahead: int) -> Iterator[R]:
    """In order. Unlike an executor's `map`, it takes only `ahead` items beyond those it gave."""
    coming: deque[Future[R]] = deque()
    threads, abandoned = ThreadPoolExecutor(min(CORES, ahead)), False
    try:
        for item in items:
            coming.append(threads.submit(function, item))
            if len(coming) > ahead:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    except GeneratorExit:
        # The garbage collector may close it under one of threading's locks, which a join needs.
        abandoned = True
        raise
    finally:
        threads.shutdown(wait=not abandoned, cancel_futures=True)
