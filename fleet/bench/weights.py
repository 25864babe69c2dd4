"""Work on weights, without an engine: the CPU codecs, Kimi K3's manifest, and sending."""

import ctypes
import json
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, product
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
import ray
import torch

from fleet.bench.measure import Result, compare, folder_of, paired, scratch, step, timed
from fleet.cluster import connection
from fleet.cluster.actors import WeightStoreActor
from fleet.config import load_config
from fleet.plan import Plan, make_plan
from fleet.profiles import PROFILES
from fleet.profiles.kimi_k3 import mxfp4
from fleet.profiles.nvfp4 import codec as nvfp4
from fleet.sync.checklist import Checklist
from fleet.sync.digests import Digests, fingerprint
from fleet.sync.export import Exporter
from fleet.sync.manifest import image_bytes
from fleet.sync.sender import Sender
from fleet.sync.staging import Staging

LAYERS = {"1x": 30, "10x": 372}  # SmolLM2, and as deep as makes it ten times the size
SECONDS = 600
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


def sender() -> Iterator[Result]:
    """What sending costs the trainer's process, as the model grows tenfold."""
    plan = make_plan(load_config({"model": folder_of("smollm2"), "pools": {"a": {}}}))
    with scratch() as folder, connection.connect(plan):
        senders = {size: _Publisher(plan, folder / size, n) for size, n in LAYERS.items()}

        def one_round() -> dict[str, float]:
            figures = {}
            for size, sender in senders.items():
                step(sender.model)
                trim_heap()
                with watching_memory() as peak:
                    figures[f"{size} s"] = timed(sender.send)
                figures[f"{size} MiB"] = peak[0] / 2**20
            return figures

        found = paired(one_round)
    yield compare("sender's memory at 10x", found["10x MiB"], "MiB", found["1x MiB"], at_most=1.25)
    yield compare("sender's time at 10x", found["10x s"], "s", found["1x s"], at_most=11)


class _Publisher:
    """The real exporter, sender and store, without a coordinator between them."""

    def __init__(self, plan: Plan, folder: Path, layers: int) -> None:
        from transformers import AutoConfig, AutoModelForCausalLM  # not in the manifest's memory

        config = AutoConfig.from_pretrained(plan.model.name, num_hidden_layers=layers)
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.model.to_empty(device="cpu").tie_weights()
        for parameter in self.model.parameters():
            parameter.data.fill_(0.01)
        self.model.save_pretrained(folder)
        self._exporter, self._sender = Exporter(folder), Sender(plan, folder)
        self._store = ray.remote(WeightStoreActor).options(num_cpus=0).remote()
        self._staging = Staging(1, "here", {"here": 0})
        self.send()

    def send(self) -> None:
        publish_id, manifest, digests = self._staging.publish_id, self._exporter.manifest, Digests()

        def deliver(refs: Any) -> Callable[[], int]:
            received = store.receive.remote(publish_id, refs["here"])
            return lambda: ray.get(received, timeout=SECONDS) or len(refs)

        store = self._store
        ray.get(store.begin.remote(publish_id, image_bytes(manifest)), timeout=SECONDS)
        self._sender.send(self._staging, self._exporter.export(self.model, digests), deliver)
        path = ray.get(store.verify.remote(publish_id, manifest, digests), timeout=SECONDS)
        ray.get(store.keep.remote([publish_id]), timeout=SECONDS)
        self._staging = Staging(publish_id + 1, "here", {"here": 0}, fingerprint(digests), path)


def trim_heap() -> None:
    """Return freed memory to the system, so that using it again counts as growth."""
    ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def watching_memory(pid: int | None = None) -> Iterator[list[int]]:
    """The most by which its private memory grew, sampled every 2 ms."""

    def private() -> int:
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    def watch() -> None:
        while not done.wait(0.002):
            peak[0] = max(peak[0], private() - before)

    process, done, peak = psutil.Process(pid), threading.Event(), [0]
    before = private()
    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
