"""The checksum in Triton. One launch reads any number of tensors, by their addresses."""

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from fleet.sync import checksum
from fleet.sync.checksum import COLUMN_KEYS, Sums

ROW_WORDS, TILE_ROWS = tl.constexpr(checksum.ROW_WORDS), tl.constexpr(4)
GOLDEN, FIRST, SECOND = map(tl.constexpr, (checksum.GOLDEN, checksum.FIRST, checksum.SECOND))


def sum_pieces(pieces: NDArray[np.int64], device: str) -> Sums:
    """Each row is an address, a size and a position."""
    table = torch.from_numpy(pieces).to(device)
    sums = table.new_empty(len(pieces))
    with torch.cuda.device_of(table):
        _sums[(len(pieces),)](table, _keys(device), sums, num_warps=8)
    return sums.cpu().numpy().view(np.uint64)


@cache
def _keys(device: str) -> torch.Tensor:
    return torch.from_numpy(COLUMN_KEYS.view(np.int32)).to(device)


@triton.jit
def _sums(pieces: tl.tensor, keys: tl.tensor, sums: tl.tensor) -> None:
    piece = pieces + 3 * tl.program_id(0).to(tl.int64)
    address, size, position = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    # From here on, bytes and words are counted from the start of the piece's first row.
    first_row, start = position // (4 * ROW_WORDS), (position % (4 * ROW_WORDS)).to(tl.int32)
    origin, end = address - start, start + size.to(tl.int32)
    columns, rows = tl.arange(0, ROW_WORDS)[None, :], tl.arange(0, TILE_ROWS)[:, None]
    aligned = (origin % 4 == 0) & (start % 4 == 0) & (end % 4 == 0)
    totals = tl.zeros((TILE_ROWS, ROW_WORDS), tl.uint64)
    row = 0
    while 4 * ROW_WORDS * row < end:
        word = (row + rows) * ROW_WORDS + columns
        if aligned:
            inside = (4 * word >= start) & (4 * word < end)
            words = tl.load(origin.to(tl.pointer_type(tl.uint32)) + word, inside, 0)
        else:
            words = tl.zeros((TILE_ROWS, ROW_WORDS), tl.uint32)
            for within in tl.static_range(4):
                byte = 4 * word + within
                data = origin.to(tl.pointer_type(tl.uint8)) + byte
                words |= (
                    tl.load(data, (byte >= start) & (byte < end), 0).to(tl.uint32) << 8 * within
                )
        totals += words.to(tl.uint64) * _row_key(first_row + row + rows)
        row += TILE_ROWS
    column_keys = tl.load(keys + columns).to(tl.uint32, bitcast=True).to(tl.uint64)
    tl.store(sums + tl.program_id(0), tl.sum(totals * column_keys).to(tl.int64, bitcast=True))


@triton.jit
def _row_key(row: tl.tensor) -> tl.tensor:
    bits = (row + ROW_WORDS + 1).to(tl.uint64) * GOLDEN
    bits = (bits ^ bits >> 30) * FIRST
    bits = (bits ^ bits >> 27) * SECOND
    return bits ^ bits >> 31 | 1
