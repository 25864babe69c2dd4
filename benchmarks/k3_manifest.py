"""Build and validate a manifest the size of Kimi K3's: python -m benchmarks.k3_manifest

The checkpoint is 96 sparse files that hold only headers. The experts have K3's names and shapes.
The other 2,628 tensors are placeholders.
"""

import json
import math
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import torch

from fleet.profiles import PROFILES
from fleet.sync.checklist import Checklist
from fleet.sync.export import Exporter

TENSORS, SHARDS = 497_220, 96
EXPERT = {
    f"{matrix}.weight_{part}": (rows, columns // values_per_byte)
    for matrix, rows, columns in (("w1", 3072, 3584), ("w3", 3072, 3584), ("w2", 3584, 3072))
    for part, values_per_byte in (("packed", 2), ("scale", 32))
}


def tensors():
    layers = "language_model.model.layers"
    for layer in range(1, 93):
        for expert in range(896):
            for name, shape in EXPERT.items():
                yield (
                    f"{layers}.{layer}.block_sparse_moe.experts.{expert}.{name}",
                    shape,
                    torch.uint8,
                )
    for index in range(TENSORS - 92 * 896 * len(EXPERT)):
        yield f"{layers}.{index % 93}.placeholder_{index}.weight", (2816, 7168), torch.bfloat16


def write_checkpoint(folder):
    listed = list(tensors())
    for shard in range(SHARDS):
        header, end = {}, 0
        for name, shape, dtype in listed[
            shard * TENSORS // SHARDS : (shard + 1) * TENSORS // SHARDS
        ]:
            start, end = end, end + math.prod(shape) * dtype.itemsize
            kind = "U8" if dtype is torch.uint8 else "BF16"
            header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with open(folder / f"model-{shard:05}.safetensors", "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(file.tell() + end)


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


with tempfile.TemporaryDirectory() as folder:
    writer = multiprocessing.get_context("fork").Process(
        target=write_checkpoint, args=[Path(folder)]
    )
    writer.start()  # in a process of its own, to keep it out of the peak
    writer.join(300)
    imports, began = peak_gb(), time.perf_counter()
    manifest = Exporter(Path(folder), PROFILES["kimi_k3"]).manifest
    built = time.perf_counter()
    checklist = Checklist(manifest, tied={})
    for tensor in tensors():
        checklist.tick(*tensor)
    checklist.finish()
    ended = time.perf_counter()

print(f"{len(manifest):,} tensors, {sum(e.nbytes for e in manifest.values()) / 1e12:.2f} TB")
print(f"built in {built - began:.1f} s, validated in {ended - built:.1f} s (target: 10 s in all)")
print(f"peak memory {peak_gb():.2f} GB, of which imports are {imports:.2f} GB (target: 1 GB)")
