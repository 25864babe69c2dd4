import os
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet.sync.checksum import checksums, cpu
from tests.support.checksums import DATA, SPANS, expected


def of(array, position=0):
    array = np.ascontiguousarray(array)
    return int(checksums([array.ctypes.data], array.nbytes, position)[0])


@pytest.mark.parametrize("threads", [1, 3])
def test_it_matches_the_definition_bit_for_bit(threads, monkeypatch):
    monkeypatch.setattr(cpu, "CORES", threads)
    monkeypatch.setattr(cpu, "THREAD_BYTES", 1)
    offsets, sizes, positions = np.array(SPANS).T
    assert checksums(DATA.ctypes.data + offsets, sizes, positions).tolist() == expected()


@given(st.lists(st.integers(0, 20_000), max_size=8), st.integers(0, 1 << 42))
def test_the_sums_of_any_partition_add_up(cuts, position):
    parts = pairwise(sorted([0, *cuts, 20_000]))
    total = sum(of(DATA[start:stop].copy(), position + start) for start, stop in parts)
    assert total % 2**64 == of(DATA[:20_000], position)


def swap(array, first, second):
    array[first], array[second] = array[second].copy(), array[first].copy()


FAULTS = {
    "a bit": lambda w, a, b: np.bitwise_xor.at(w, (a % 8, a, b), 1 << a % 16),
    "two sign bits": lambda w, a, b: np.bitwise_xor.at(w, (0, [a, b], 1), 1 << 15),
    "two values": lambda w, a, b: swap(w, (0, a, a), (0, a, b)),
    "two rows": lambda w, a, b: swap(w, (0, a), (0, b)),
    "two columns": lambda w, a, b: swap(w, (..., a), (..., b)),
    "two experts": lambda w, a, b: swap(w, a % 4, 4 + b % 4),
    "a transpose": lambda w, a, b: np.copyto(w[a % 8], w[a % 8].T.copy()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_sees_a_hundred_of_each_fault(fault):
    """An expert fills whole rows of the checksum, so its words keep their columns in a swap."""
    draws = np.random.default_rng(0)
    for _ in range(100):
        weights = draws.integers(1 << 16, size=(8, 64, 64), dtype=np.uint16)
        before = of(weights)
        FAULTS[fault](weights, *map(int, draws.choice(64, 2, replace=False)))
        assert of(weights) != before


def test_the_same_bytes_in_another_place_differ():
    assert len({of(DATA[:64], position) for position in (0, 2, 4, 64, 4096, 1 << 40)}) == 6


@pytest.mark.engine
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_triton_kernel_compiles_for_a_gpu(capability, tmp_path, monkeypatch):
    """The interpreter checks no types."""
    import triton
    from triton.backends.compiler import GPUTarget

    from fleet.sync.checksum import gpu

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    source = triton.compiler.ASTSource(
        gpu._sums, {"pieces": "*i64", "keys": "*i32", "sums": "*i64"}
    )
    kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 8})
    assert "ld.global" in kernel.asm["ptx"]


@pytest.mark.engine
def test_the_triton_kernel_passes_its_gpu_test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "--noconftest", "tests/gpu/test_triton_checksum.py"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "1 passed" in result.stdout and not result.returncode, result.stdout
