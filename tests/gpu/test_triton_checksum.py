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
