"""Weight sync: the checksum's speed, and what each part reads, sends and holds."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import ray
import torch
import torch.distributed as dist
from numba import njit
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fleet import Fleet, PublishReport
from fleet.bench import measure
from fleet.bench.measure import Result, compare, folder_of, paired, scratch, step, timed
from fleet.cluster import connection
from fleet.cluster.stores import start_store
from fleet.config import load_config
from fleet.plan import Plan, make_plan
from fleet.recipes.trainer.policy import load_model
from fleet.sync.checkpoint import read_checkpoint
from fleet.sync.checksum import checksums
from fleet.sync.layout import Layout
from fleet.sync.source import WeightSource
from fleet.sync.staging import Staging
from fleet.sync.threads import CORES

SECONDS = 1800
TRAINER_RANKS, ENGINE_RANKS = 2, 4
LAYERS = {"1x": 30, "10x": 372}  # SmolLM2, and as deep as makes it ten times the size


def checksum() -> Iterator[Result]:
    """Over 2 GiB, beside adding up its 64-bit words in as many threads."""
    words, add_up = np.arange(1 << 28, dtype=np.uint64), njit(nogil=True)(lambda part: part.sum())

    def read() -> None:
        with ThreadPoolExecutor(CORES) as threads:
            list(threads.map(add_up, np.array_split(words, CORES)))

    def one_round() -> dict[str, float]:
        ours = timed(lambda: checksums([words.ctypes.data], words.nbytes, 0))
        return {"ours": words.nbytes / ours / 1e9, "read": words.nbytes / timed(read) / 1e9}

    speeds = paired(one_round, rounds=15)
    yield compare("CPU checksum", speeds["ours"], "GB/s", speeds["read"], at_least=0.7)


def shards() -> Iterator[Result]:
    """Granite, from an FSDP2 trainer to one replica, at a step that changes 2% of the values."""
    model = folder_of("granite")
    size = sum(tensor.nbytes for _, tensor in read_checkpoint(model)) / 1e6
    config = {"model": model, "pools": {"a": {"tensor_parallel": ENGINE_RANKS}}}
    config["engine"] = {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 26}
    with scratch() as folder, Fleet.start(config | {"run_dir": folder / "run"}) as fleet:
        task = ray.remote(num_cpus=0, max_calls=1)(_trainer_rank)
        ranks = [task.remote(fleet, model, folder / "meet", rank) for rank in range(TRAINER_RANKS)]
        reports, growths, stored = zip(*ray.get(ranks, timeout=SECONDS), strict=True)
    first, delta = ({k: v / 1e6 for k, v in report.rank_bytes.items()} for report in reports[0])
    share, shard = size / ENGINE_RANKS, size / TRAINER_RANKS
    yield compare("loaded by one engine rank", delta["loaded"], "MB", share, at_most=1.1)
    sent = {"sent_in_full": first["sent"], "sent_as_a_delta": delta["sent"]}
    yield compare("read by one trainer rank", delta["read"], "MB", shard, at_most=1.2, **sent)
    yield compare("the store's memory", stored[0] / 1e6, "MB", size, at_most=1.2)
    # Here the base of its deltas is the replica's own image. On another node it takes a shard.
    own = max(growths) / 1e6
    name = "a trainer rank's extra memory, with the base of its deltas"
    yield compare(name, own + delta["read"], "MB", shard, at_most=1.1, own=own)


def _trainer_rank(
    fleet: Fleet, folder: Path, rendezvous: Path, rank: int
) -> tuple[list[PublishReport], int, int]:
    """Two reports, the growth of its memory in a publish, and the most that the store held."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=TRAINER_RANKS)
    model = fully_shard(load_model(folder))
    first = fleet.publish(model, reference=False)
    siblings = psutil.Process(os.getppid()).children()
    (store,) = (process.pid for process in siblings if "WeightStor" in process.name())
    step(model)
    measure.trim_heap()
    with (
        measure.watching_memory() as growth,
        measure.watching_memory(store) as stores_own,
        measure.watching(lambda: measure.stored_bytes(store)) as stored,
    ):
        delta = fleet.publish(model, reference=False)
    dist.destroy_process_group()
    return [first, delta], growth[0], stored[0] + stores_own[0]


def sender() -> Iterator[Result]:
    """What sending costs the trainer's process, as the model grows tenfold."""
    with scratch() as folder, connection.connect(_plan(folder_of("smollm2"))):
        senders = {size: _Publisher(folder / size, n) for size, n in LAYERS.items()}

        def one_round() -> dict[str, float]:
            figures = {}
            for size, sender in senders.items():
                step(sender.model)
                measure.trim_heap()
                with measure.watching_memory() as peak:
                    figures[f"{size} s"] = timed(sender.send)
                figures[f"{size} MiB"] = peak[0] / 2**20
            return figures

        found = paired(one_round)
    yield compare("sender's memory at 10x", found["10x MiB"], "MiB", found["1x MiB"], at_most=1.25)
    yield compare("sender's time at 10x", found["10x s"], "s", found["1x s"], at_most=11)


def _plan(model: Path) -> Plan:
    return make_plan(load_config({"model": model, "pools": {"a": {}}}))


class _Publisher:
    """The real exporter, sender and store, without a coordinator between them."""

    def __init__(self, folder: Path, layers: int) -> None:
        config = AutoConfig.from_pretrained(folder_of("smollm2"), num_hidden_layers=layers)
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.model.to_empty(device="cpu").tie_weights()
        for parameter in self.model.parameters():
            parameter.data.fill_(0.01)
        self.model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(folder_of("smollm2")).save_pretrained(folder)
        self._source = WeightSource(_plan(folder), folder, "here", Layout.of)
        self._store = start_store(None)
        self._staging = Staging(1, 1, {"here": 0}, [])
        self.send()

    def send(self) -> None:
        def deliver(refs: Any) -> Callable[[], int]:
            received = store.receive.remote(number, refs["here"])
            return lambda: ray.get(received, timeout=SECONDS) or len(refs)

        store, number = self._store, self._staging.publish_id
        own = self._source.prepare(self.model.state_dict())
        ray.get(store.begin.remote(number, own.layout.nbytes), timeout=SECONDS)
        self._source.send(own, self._staging, deliver)
        path, _ = ray.get(store.seal.remote(number, own.layout.spans), timeout=SECONDS)
        ray.get(store.keep.remote(number), timeout=SECONDS)
        base = number, own.layout.nbytes, {"here": path}
        self._staging = Staging(number + 1, 1, {"here": 0}, [], *base)
