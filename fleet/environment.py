"""The process's own environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def overriding(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a while. Others that are set meanwhile are left alone."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)
