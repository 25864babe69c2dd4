"""The checksum's definition in plain Python, and cases that its kernels must get right."""

import numpy as np

from fleet.sync.checksum import COLUMN_KEYS, PIECE_BYTES, ROW_BYTES, ROW_WORDS, mix

DATA = np.random.default_rng(0).integers(256, size=PIECE_BYTES + 3 * ROW_BYTES, dtype=np.uint8)
SPANS = [
    (0, 0, 0),
    (0, 1, 0),
    (1, 2, 1),
    (4, 64, 4088),
    (3, 9, 4094),
    (2, 5 * ROW_BYTES + 6, 8),
    (0, 4 * ROW_BYTES, 3 << 40),
    (8, PIECE_BYTES + 20, 12),
]
"""Each is an offset in DATA, a size and a position."""


def by_definition(data, position):
    places = position + np.arange(len(data), dtype=np.uint64)
    rows, columns = np.divmod(places // 4, np.uint64(ROW_WORDS))
    keys = (mix(rows + np.uint64(ROW_WORDS)) | 1) * COLUMN_KEYS[columns]
    return int((keys * (data.astype(np.uint64) << 8 * (places % 4))).sum())


def expected():
    return [by_definition(DATA[at : at + size], position) for at, size, position in SPANS]
