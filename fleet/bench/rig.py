"""Weight sync from a trainer's tensors to an engine's parameters, with neither Ray nor vLLM.

The sender, the GPU transports, the stores and the loading are the fleet's own. Each store is a
process, which a socket reaches in place of Ray's calls and its object store.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from fleet.engine.replay import Copy, FromImage, Recording
from fleet.sync.blocks import Nodes, Tally
from fleet.sync.buckets import Bucket
from fleet.sync.checksum import Sums
from fleet.sync.export import Part
from fleet.sync.image import MappedImage
from fleet.sync.layout import Layout, joined
from fleet.sync.manifest import Manifest, whole
from fleet.sync.sender import Sender
from fleet.sync.staging import Sent, Staging
from fleet.sync.store import WeightStore
from fleet.sync.transports import BucketRef, Receiver, Transport
from fleet.sync.transports.collective import CollectiveTransport
from fleet.sync.transports.ipc import IpcTransport

HERE, LOOPBACK, SECONDS = "here", "127.0.0.1", 120


class StoreProcess(BaseManager):
    store: Callable[[], Any]


StoreProcess.register("store", WeightStore)


class Rig:
    """One trainer rank on the node `HERE`. Every store keeps the whole model."""

    def __init__(self, layout: Layout, stores: dict[str, Any], plan: Any) -> None:
        self.layout, self.stores = layout, stores
        self.sender = SocketSender(plan, Path(), HERE)
        self.sums: Sums
        needs = [([*stores], np.ones(len(layout.spans), np.bool_))]
        self._staging = Staging(0, 1, dict.fromkeys(stores, 0), needs)
        self._calls = ThreadPoolExecutor(4 * len(stores))

    def send(self, parts: Iterable[Part]) -> Sent:
        def deliver(refs: dict[str, BucketRef]) -> Callable[[], int]:
            calls = [self._calls.submit(self.stores[n].receive, number, refs[n]) for n in refs]
            return lambda: len([call.result(SECONDS) for call in calls])

        number, tally = self._staging.publish_id + 1, Tally(self.layout, {})
        self._staging = self._staging._replace(publish_id=number)
        for store in self.stores.values():
            store.begin(number, self.layout.nbytes)
        sent = self.sender.send(self._staging, self.layout, parts, tally, deliver)
        self.sums = tally.finish()
        return sent

    def seal(self) -> dict[str, str]:
        """The path of each image that has the checksums of what was sent."""
        number, order, paths = self._staging.publish_id, self.layout.order, {}
        spans, firsts = joined(self.layout.spans[order])
        for node, store in self.stores.items():
            path, sums = store.seal(number, spans)
            store.keep(number)
            if np.array_equal(sums, np.add.reduceat(self.sums[order], firsts)):
                paths[node] = path
        base: dict[str, Any] = {"base_bytes": self.layout.nbytes, "base_paths": paths}
        self._staging = self._staging._replace(base=number, **base)
        return paths


@contextmanager
def rig(
    manifest: Manifest, device: str, *others: str, bucket_mib: int = 64, seconds: float = SECONDS
) -> Iterator[Rig]:
    """With a store on the trainer's node, and on each of the others."""
    weights = SimpleNamespace(transport="auto", deltas=True, bucket_mib=bucket_mib)
    config = SimpleNamespace(weights=weights, timeouts=SimpleNamespace(reload=seconds))
    with ExitStack() as stack:
        stores = {}
        for node in HERE, *others:
            process = StoreProcess(ctx=get_context("spawn"))
            process.start(as_host, (node,))
            stores[node] = stack.enter_context(process).store()
        as_host(HERE)
        made = Rig(Layout.of(manifest), stores, SimpleNamespace(config=config, device=device))
        stack.callback(made.sender.close)
        yield made


def as_host(name: str) -> None:
    """NCCL takes one rank for each GPU of a host. As separate hosts, they talk over loopback."""
    os.environ.update(NCCL_HOSTID=name, NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")


class Loader:
    """An engine rank whose layers each hold one parameter, which joins some tensors end to end."""

    def __init__(self, path: str, layout: Layout, groups: Iterable[list[str]], device: str) -> None:
        self.model, recording = torch.nn.ModuleList(), Recording({}, {}, [], {})
        for names in groups:
            copies, size = [], 0
            for name in names:
                like = torch.empty(layout.manifest[name].shape, device="meta")
                copies.append(Copy(name, whole(like.shape), size, like.stride()))
                size += like.numel()
            self.model.append(layer := torch.nn.Module())
            values = torch.zeros(size, dtype=torch.bfloat16, device=device)
            layer.weight = torch.nn.Parameter(values, requires_grad=False)
            recording.layers[layer] = {"weight": copies}
        self.source = FromImage(recording, MappedImage(path, layout))

    def load(self, sums: Sums) -> list[int]:
        """Gives the cells that arrived wrong."""
        self.source.begin(sums)
        for layer in self.model:
            self.source.fill(layer, {"weight": cast(torch.Tensor, layer.weight)})
        return self.source.wrong


class SocketSender(Sender):
    def _new_transport(self, name: str, nodes: Nodes) -> Transport:
        if name in ("collective", "nccl"):
            return CollectiveTransport(sorted(nodes), LOOPBACK, self._seconds, nccl=name == "nccl")
        return IpcTransport(nodes) if name == "ipc" else InlineTransport(nodes)


class InlineRef(NamedTuple):
    bucket: Bucket

    def fetch(self, receiver: Receiver) -> Bucket:
        return self.bucket


class InlineTransport(NamedTuple):
    nodes: Nodes

    @contextmanager
    def send(self, bucket: Bucket) -> Iterator[dict[str, BucketRef]]:
        yield dict.fromkeys(self.nodes, InlineRef(bucket))

    def close(self) -> None:
        pass
