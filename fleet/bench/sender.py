"""What sending costs the trainer's process, as the model grows tenfold. No engine runs."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from fleet.bench.measure import (
    Result,
    compare,
    folder_of,
    paired,
    step,
    timed,
    trim_heap,
    watching_memory,
)
from fleet.cluster import connection
from fleet.cluster.hardware import WeightStoreActor
from fleet.config import load_config
from fleet.plan import Plan, make_plan
from fleet.sync.digests import Digests, fingerprint
from fleet.sync.export import Exporter
from fleet.sync.manifest import image_bytes
from fleet.sync.sender import Sender
from fleet.sync.staging import Staging

LAYERS = {"1x": 30, "10x": 372}  # SmolLM2, and as deep as makes it ten times the size
SECONDS = 600


def measure() -> Iterator[Result]:
    plan = make_plan(load_config({"model": folder_of("smollm2"), "pools": {"a": {}}}))
    with TemporaryDirectory(prefix="fleet-bench-") as scratch, connection.connect(plan):
        senders = {size: _Publisher(plan, Path(scratch, size), n) for size, n in LAYERS.items()}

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
