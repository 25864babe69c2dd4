"""Work on weights, without an engine: the CPU codecs, and Kimi K3's manifest."""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import torch

from fleet.bench.measure import Result, compare, paired, scratch, timed, trim_heap, watching_memory
from fleet.profiles import PROFILES
from fleet.profiles.kimi_k3 import mxfp4
from fleet.profiles.nvfp4 import codec as nvfp4
from fleet.sync.checklist import Checklist
from fleet.sync.export import Exporter

TENSORS, SHARDS = 497_220, 96
EXPERT = {
    f"{matrix}.weight_{part}": (rows, columns // values_per_byte)
    for matrix, rows, columns in (("w1", 3072, 3584), ("w3", 3072, 3584), ("w2", 3584, 3072))
    for part, values_per_byte in (("packed", 2), ("scale", 32))
}


def codecs() -> Iterator[Result]:
    """On one thread, with Granite's experts for NVFP4 and one of Kimi K3's matrices for MXFP4."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        yield _codec("NVFP4", (32, 1024, 1024), nvfp4.quantize, _nvfp4_reference, at_least=20)
        yield _codec("MXFP4", (3072, 3584), mxfp4.quantize, mxfp4_reference, at_least=10)
    finally:
        torch.set_num_threads(threads)


def _codec(
    name: str, shape: tuple[int, ...], *quantizers: Callable[[torch.Tensor], Any], at_least: int
) -> Result:
    weights = (torch.randn(shape) * 0.02).bfloat16()
    seconds = paired(lambda: {str(q): timed(partial(q, weights)) for q in quantizers}, rounds=5)
    ours, reference = (weights.numel() / each / 1e6 for each in seconds.values())
    return compare(name, ours, "M values/s", reference, at_least=at_least)


def _nvfp4_reference(weights: torch.Tensor) -> Any:
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant

    scales = 2688 / weights.abs().amax((1, 2)).float()
    return [ref_nvfp4_quant(one, scale, 16) for one, scale in zip(weights, scales, strict=True)]


def mxfp4_reference(weights: torch.Tensor) -> Any:
    """By compressed-tensors, which vLLM installs."""
    from compressed_tensors.compressors.mxfp4.base import MXFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme, blocks = preset_name_to_scheme("MXFP4A16", ["Linear"]), weights.unflatten(-1, (-1, 32))
    scale, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights)
    return MXFP4PackedCompressor.compress({"weight": weights, "weight_scale": scale}, scheme)


def k3_manifest() -> Iterator[Result]:
    """The baselines are json.loads of the headers, and the memory that was in use before."""
    with scratch() as folder:
        tensors = _k3_tensors()
        parsing = sum(_write_shard(folder / f"{i:05}.safetensors", tensors) for i in range(SHARDS))
        trim_heap()
        before, began = psutil.Process().memory_info().rss / 1e9, perf_counter()
        with watching_memory() as growth:
            checklist = Checklist(Exporter(folder, PROFILES["kimi_k3"]).manifest, tied={})
            built = perf_counter()
            for tensor in _k3_tensors():
                checklist.tick(*tensor)
            checklist.finish()
            ended = perf_counter()
    name, peak = f"manifest of {TENSORS:,} tensors", before + growth[0] / 1e9
    stages = {"build": built - began, "validate": ended - built}
    yield Result(name, ended - began, "s", parsing, "at most 10 s", ended - began <= 10, stages)
    yield Result(f"{name}, peak memory", peak, "GB", before, "at most 1 GB", peak <= 1, {})


def _k3_tensors() -> Iterator[tuple[str, tuple[int, ...], torch.dtype]]:
    """The experts have K3's names and shapes. The other 2,628 tensors are placeholders."""
    layers = "language_model.model.layers"
    for layer, expert in product(range(1, 93), range(896)):
        for name, shape in EXPERT.items():
            yield f"{layers}.{layer}.block_sparse_moe.experts.{expert}.{name}", shape, torch.uint8
    for index in range(TENSORS - 92 * 896 * len(EXPERT)):
        yield f"{layers}.{index % 93}.placeholder_{index}.weight", (2816, 7168), torch.bfloat16


def _write_shard(path: Path, tensors: Iterator[Any]) -> float:
    """A sparse file that holds only a header. Returns the seconds that parsing that takes."""
    header, end = {}, 0
    for name, shape, dtype in islice(tensors, math.ceil(TENSORS / SHARDS)):
        start, end = end, end + math.prod(shape) * dtype.itemsize
        kind = "U8" if dtype is torch.uint8 else "BF16"
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return timed(partial(json.loads, text))
