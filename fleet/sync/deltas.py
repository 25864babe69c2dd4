"""A block as its differences from the image before, without loss.

An optimizer step changes few BF16 values, each by a few units in the last place. So the gaps
between the 16-bit words that changed are small, as are the changes, and their bytes compress well.
A delta can be taken away as well as added, so it is also what undoes the step.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from fleet.sync.buckets import Block, Bytes, read_spans

MOST_CHANGED = 0.25  # beyond this share, encoding a block saves less than it costs
WORD = np.dtype("<u2")


def encode(block: Block, image: Bytes) -> Block:
    """Against an image, on the device that holds the block. It stays whole if that is as good."""
    from fleet.sync.changes import changes  # numba is slow to import

    if (block.spans % WORD.itemsize).any() or block.spans.sum(axis=1).max() > len(image):
        return block
    old, new = read_spans(image, block.spans), block.data
    most = int(MOST_CHANGED * len(old) / WORD.itemsize)
    if isinstance(new, np.ndarray):
        planes = changes(_words(old), _words(new), most)
    else:
        planes = _changes_on_device(old, new, most)
    if planes is None:
        return block
    encoded = np.frombuffer(pa.Codec("zstd", 1).compress(planes.ravel()), np.uint8)
    # A copy, since Arrow's buffer has room for the worst case.
    return Block(block.spans, encoded.copy(), planes.shape[1]) if len(encoded) < len(old) else block


def apply(delta: Block, image: Bytes, sign: int) -> bool:
    """In place. Returns False, having changed nothing, if the delta cannot be decoded."""
    from fleet.sync.changes import PLANES, change

    try:
        data = pa.Codec("zstd").decompress(delta.data, PLANES * delta.changed)
    except (pa.ArrowException, OSError):
        return False
    planes = np.frombuffer(data, np.uint8).reshape(PLANES, delta.changed)
    return bool(change(image.view(WORD), delta.spans // WORD.itemsize, planes, sign))


def _words(data: Bytes) -> Any:
    """Read-only, or numba would compile each mix of arrays that are and are not."""
    words = data.view(WORD)
    words.flags.writeable = False
    return words


def _changes_on_device(old: Bytes, new: Any, most: int) -> Any:
    """Only the changes come back to the host. None if there are too many."""
    import torch

    from fleet.sync.changes import planes_of

    steps = new.view(torch.int16) - torch.tensor(old.view(np.int16), device=new.device)
    if steps.count_nonzero() > most:
        return None
    places = steps.nonzero().squeeze(1)
    return planes_of(places.cpu().numpy(), steps[places].cpu().numpy())
