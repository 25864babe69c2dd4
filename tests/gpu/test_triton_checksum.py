"""On a GPU, or on a CPU under TRITON_INTERPRET=1."""

import os

import numpy as np
import pytest
import torch

from fleet.sync import checksum
from fleet.sync.checksum import checksums
from tests.support.checksums import DATA, SPANS, expected

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU"),
]


def test_it_matches_the_definition_bit_for_bit(monkeypatch):
    from fleet.sync.checksum import gpu

    monkeypatch.setattr(checksum, "_sum_pieces", gpu.sum_pieces)
    data, (offsets, sizes, positions) = torch.tensor(DATA, device=DEVICE), np.array(SPANS).T
    assert checksums(data.data_ptr() + offsets, sizes, positions, DEVICE).tolist() == expected()


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
def test_its_speed_beside_a_plain_read():
    from triton.testing import do_bench

    data = torch.randint(1 << 62, [1 << 29], device=DEVICE)

    def whole():
        return checksums([data.data_ptr()], data.nbytes, 0, DEVICE)

    before = whole()
    ours, read = (data.nbytes / do_bench(work) / 1e6 for work in (whole, data.sum))
    print(f"checksum {ours:.0f} GB/s, read {read:.0f} GB/s on {torch.cuda.get_device_name()}")
    data[-1] ^= 1
    assert whole() != before
