"""A block as its differences from the image before, without loss.

An optimizer step changes few BF16 values, each by a few units in the last place. So the gaps
between the 16-bit words that changed are small, as are the changes, and their bytes compress well.
A delta can be taken away as well as added, so it is also what undoes the step.
"""

from typing import Any, cast

import numpy as np
import pyarrow as pa

from fleet.sync.buckets import Block, Bytes, read_spans
from fleet.sync.checksum import COLUMN_KEYS, Sums

MOST_CHANGED = 0.25  # beyond this share, encoding a block saves less than it costs
WORD = np.dtype("<u2")


def encode(block: Block, image: Bytes) -> Block:
    """Against an image, on the device that holds the block. It stays whole if much changed."""
    from fleet.sync.changes import changes  # numba is slow to import

    if (block.spans % WORD.itemsize).any() or block.spans.sum(axis=1).max() > len(image):
        return block
    most = int(MOST_CHANGED * len(block.data) / WORD.itemsize)
    if isinstance(block.data, np.ndarray):
        planes = changes(_words(read_spans(image, block.spans)), _words(block.data), most)
    else:
        planes = _changes_on_device(block, image, most)
    if planes is None:
        return block
    encoded = np.frombuffer(pa.Codec("zstd", 1).compress(planes.ravel()), np.uint8)
    # A copy, since Arrow's buffer has room for the worst case.
    return Block(block.spans, encoded.copy(), planes.shape[1])


def apply(delta: Block, image: Bytes, sign: int) -> Sums | None:
    """In place. Gives its spans' new sums, or None, having changed nothing, if it is damaged."""
    from fleet.sync.changes import PLANES, change

    try:
        data = pa.Codec("zstd").decompress(delta.data, PLANES * delta.changed)
    except (pa.ArrowException, OSError):
        return None
    planes = np.frombuffer(data, np.uint8).reshape(PLANES, delta.changed)
    words, spans = image.view(WORD), delta.spans // WORD.itemsize
    return cast(Sums | None, change(words, spans, planes, sign, COLUMN_KEYS))


def _words(data: Bytes) -> Any:
    """Read-only, or numba would compile each mix of arrays that are and are not."""
    words = data.view(WORD)
    words.flags.writeable = False
    return words


def _changes_on_device(block: Block, image: Bytes, most: int) -> Any:
    """What `changes` gives. Only that comes back to the host."""
    import torch

    new = block.data.view(torch.int16)
    old = torch.empty(new.shape, dtype=new.dtype, pin_memory=new.is_cuda)
    read_spans(image, block.spans, out=old.numpy().view(np.uint8))
    steps = old.to(new.device, non_blocking=True).neg_().add_(new)
    # In slices, since torch counts through a copy of eight bytes for each word.
    if sum(part.count_nonzero() for part in steps.chunk(4)) > most:
        return None
    places = steps.nonzero().squeeze(1).int()
    gaps, steps = places.diff(prepend=places.new_zeros(1)), steps[places]
    columns = (part[:, None].view(torch.uint8) for part in (gaps, steps << 1 ^ steps >> 15))
    return torch.cat([bytes_of.T for bytes_of in columns]).cpu().numpy()
