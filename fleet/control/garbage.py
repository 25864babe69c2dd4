"""A large batch is many objects that live for the whole step. Scanning them is a waste."""

import gc

YOUNG_OBJECTS = 100_000


def collect_less_often() -> None:
    """For the coordinator's process, once its imports are done."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
