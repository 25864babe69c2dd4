"""A publish of a large model on GPUs, on paper: our measured costs under stated hardware rates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fleet.bench.measure import CHANGED, Result, paired, timed
from fleet.sync import deltas
from fleet.sync.buckets import Block
from fleet.sync.changes import changes

# In bytes a second. None of these was measured.
HOST_MEMORY, GPU_MEMORY = 400e9, 3000e9
PCIE_PINNED, PCIE_PAGEABLE = 50e9, 12e9
NETWORK = 10e9  # into one node
STORE_CORES = 64
PARAMETER_SECONDS, CANARY_SECONDS = 0.0005, 0.2

TRAINER_PASSES = 8  # over a GPU's memory: the cast, the finite check, the checksum and the delta
ENGINE_PASSES = 6  # the checksum, the conversion and its copy, and the sums for live checks
STORE_PASSES = 2 - (1 - CHANGED) ** 32  # it reads all, and writes each cache line that changed
SAMPLE_BYTES, BLOCK_BYTES = 512 << 20, 8 << 20


class Case(NamedTuple):
    name: str
    nbytes: float
    trainer_ranks: int
    engine_ranks: int
    parameters: int
    """Of one engine rank."""
    target: float


CASES = Case("Qwen3-30B-A3B", 61e9, 8, 4, 435, 3), Case("Kimi K3", 1560e9, 256, 8, 2000, 15)


def measure() -> Iterator[Result]:
    """The baseline is the time in which the engine's ranks could merely read their shares."""
    cost = _costs()
    for name, nbytes, trainer_ranks, engine_ranks, parameters, target in CASES:
        shard, share = nbytes / trainer_ranks, nbytes / engine_ranks
        exporting = shard * (1 / PCIE_PAGEABLE + TRAINER_PASSES / GPU_MEMORY + cost["compress"])
        reading = max(share / PCIE_PINNED, nbytes / HOST_MEMORY)
        stages = {
            "send": max(exporting, nbytes * cost["delta"] / NETWORK),  # at the same time
            "store": nbytes * max(cost["apply"] / STORE_CORES, STORE_PASSES / HOST_MEMORY),
            "load": reading + share * ENGINE_PASSES / GPU_MEMORY + parameters * PARAMETER_SECONDS,
            "canary": CANARY_SECONDS,
        }
        total, goal = sum(stages.values()), f"at most {target} s"
        yield Result(f"on paper, {name}", total, "s", reading, goal, total <= target, stages)


def _costs() -> dict[str, float]:
    """For each byte of the model: a delta's size, and the seconds that one core spends."""
    draws = np.random.default_rng(0)
    image = draws.integers(1 << 16, size=SAMPLE_BYTES // 2, dtype=np.uint16).view(np.uint8)
    words, starts = image[:BLOCK_BYTES].view(np.uint16), range(0, len(image), BLOCK_BYTES)
    steps = draws.choice([-1, 0, 1], len(words), p=[CHANGED / 2, 1 - CHANGED, CHANGED / 2])
    planes = changes(words, (words + steps).astype(np.uint16), len(words))

    def compress() -> np.ndarray:
        """All that the host does for a block whose changes were found on a GPU."""
        return np.frombuffer(pa.Codec("zstd", 1).compress(planes.ravel()), np.uint8)

    data = compress()
    blocks = [Block(np.array([(start, BLOCK_BYTES)]), data, planes.shape[1]) for start in starts]

    def one_round() -> dict[str, float]:
        return {
            "compress": timed(lambda: [compress() for _ in starts]),
            "apply": timed(lambda: [deltas.apply(block, image, 1) for block in blocks]),
        }

    seconds = {name: total / len(image) for name, total in paired(one_round, rounds=5).items()}
    return seconds | {"delta": len(data) / BLOCK_BYTES}
