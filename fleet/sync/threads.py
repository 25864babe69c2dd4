"""Work on a stream of bytes in several threads, within bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

THREADS = min(16, len(os.sched_getaffinity(0)))
AHEAD = 2 * THREADS  # more would only fall out of the cache
RUN_BYTES = 16 << 20  # waking a thread can take as long as hashing a few MiB

T = TypeVar("T")
R = TypeVar("R")


def map_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """In order. Unlike an executor's `map`, it takes only a few items beyond those it has given."""
    coming: deque[Future[R]] = deque()
    threads, abandoned = ThreadPoolExecutor(THREADS), False
    try:
        for item in items:
            coming.append(threads.submit(function, item))
            if len(coming) > AHEAD:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    except GeneratorExit:
        # The garbage collector may close it under one of threading's locks, which a join needs.
        abandoned = True
        raise
    finally:
        threads.shutdown(wait=not abandoned, cancel_futures=True)


def map_in_runs(
    function: Callable[[T], R], items: Iterable[T], nbytes: Callable[[T], int]
) -> Iterator[R]:
    """`map_ahead` for items of any size: small ones go to a thread together."""
    return chain.from_iterable(map_ahead(lambda run: [*map(function, run)], _runs(items, nbytes)))


def _runs(items: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    run, size = [], 0
    for item in items:
        run.append(item)
        if (size := size + nbytes(item)) >= RUN_BYTES:
            yield run
            run, size = [], 0
    if run:
        yield run
