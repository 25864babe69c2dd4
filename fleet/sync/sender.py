"""A trainer rank's side of staging: its parts become buckets for the stores that need them."""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from fleet.errors import PublishRejected
from fleet.runs import records
from fleet.sync import blocks, deltas
from fleet.sync.blocks import Checked, Filling, Nodes, Tally
from fleet.sync.buckets import Block, Bucket, Bytes
from fleet.sync.export import Part, reading
from fleet.sync.layout import Layout
from fleet.sync.staging import Sent, Staging
from fleet.sync.threads import CORES, map_ahead
from fleet.sync.transports import BucketRef, Transport, TransportError
from fleet.sync.transports.collective import CollectiveTransport
from fleet.sync.transports.directory import DirectoryTransport
from fleet.sync.transports.ipc import IpcTransport

if TYPE_CHECKING:
    from fleet.plan import Plan

BUCKETS_IN_FLIGHT = 2
BLOCK_BYTES = 2 << 20  # copied, checked, summed and compared while it is in a CPU's cache
GPU_THREADS = 2
MOST_NCCL_SENDERS = 16  # each has a communicator in every store, which takes memory on a GPU

Deliver = Callable[[dict[str, BucketRef]], Callable[[], int]]
"""Has these stores fetch a bucket. What it returns waits, and says how many of them did."""
Addressed = tuple[Nodes, Bucket]


class Sender:
    def __init__(self, plan: "Plan", run_dir: Path, node: str) -> None:
        self.node, self._plan, self._run_dir = node, plan, run_dir
        self._seconds = plan.config.timeouts.reload / 2  # within the coordinator's wait
        self._stores: dict[str, int] = {}
        self._transports: dict[tuple[str, Nodes], Transport] = {}
        self._base: tuple[tuple[int, int], Bytes] | None = None
        self._failed = False
        """Whether a transport has failed since the set of stores last changed."""

    def send(
        self,
        staging: Staging,
        layout: Layout,
        parts: Iterable[Part],
        tally: Tally,
        deliver: Deliver,
    ) -> Sent:
        if staging.stores != self._stores:
            self.close()
            self._stores, self._failed = staging.stores, False
        sent, unconfirmed = Sent(), deque[Addressed]()

        def route(nodes: Nodes, bucket: Bucket) -> list[tuple[Transport, Bucket]]:
            ways = []
            for some in filter(None, (nodes & {self.node}, nodes - {self.node})):
                name = self._choose(some, staging, on_gpu=torch.is_tensor(bucket.data))
                if self.node not in some or len(staging.stores) == 1:
                    sent.transport = name if name != "object_store" else sent.transport
                carried = bucket if name in ("ipc", "nccl") else _on_host(bucket)
                ways.append((self._open(name, some, deliver), carried))
            return ways

        buckets = self._buckets(staging, layout, parts, tally, sent)
        try:
            try:
                _pipe(buckets, route, deliver, unconfirmed)
            except TransportError as failure:
                self.close()
                sent.failure, self._failed = str(failure), True
                for rest in unconfirmed, buckets:  # writing a bucket twice does no harm
                    _pipe(rest, route, deliver, deque())
        except BaseException as error:
            self.close()  # a group that was left in mid-bucket is out of step
            if isinstance(error, TransportError):
                raise PublishRejected(str(error)) from error
            raise
        return sent

    def close(self) -> None:
        self._base = None
        while self._transports:
            self._transports.popitem()[1].close()

    def _choose(self, nodes: Nodes, staging: Staging, *, on_gpu: bool) -> str:
        wanted = self._plan.config.weights.transport
        if self._failed or wanted == "object_store":
            return "object_store"
        if self.node in nodes:
            return "ipc" if on_gpu and wanted == "auto" else "object_store"
        has_gpu = self._plan.device == "cuda" and torch.cuda.is_initialized()
        if wanted in ("auto", "collective") and has_gpu and staging.senders <= MOST_NCCL_SENDERS:
            return "nccl"
        if wanted == "auto":  # with several nodes to reach, a broadcast spares the sender's link
            return "collective" if len(nodes) > 1 else "object_store"
        return wanted

    def _open(self, name: str, nodes: Nodes, deliver: Deliver) -> Transport:
        """One that uses a GPU first has to carry a known pattern intact."""
        if not (transport := self._transports.get((name, nodes))):
            transport = self._transports[name, nodes] = self._new_transport(name, nodes)
            if name in ("ipc", "nccl"):
                test = Bucket.self_test()
                with transport.send(test._replace(data=torch.tensor(test.data).cuda())) as refs:
                    deliver(dict(refs))()
        return transport

    def _new_transport(self, name: str, nodes: Nodes) -> Transport:
        import ray  # only here, so that the rest can be tested on a GPU that has no Ray

        from fleet.sync.transports.object_store import ObjectStoreTransport

        if name in ("collective", "nccl"):
            host = ray.util.get_node_ip_address()
            return CollectiveTransport(sorted(nodes), host, self._seconds, nccl=name == "nccl")
        if name == "directory":
            return DirectoryTransport(nodes, self._run_dir / records.OUTBOX)
        if name == "ipc":
            return IpcTransport(nodes)
        return ObjectStoreTransport(nodes, self._seconds)

    def _base_image(self, staging: Staging) -> Bytes | None:
        """None also if its store has gone meanwhile. The mapping is kept, with its page tables."""
        known, self._base = self._base, None
        with suppress(FileNotFoundError):
            if path := staging.base_paths.get(self.node):
                key = os.stat(path).st_ino, staging.base_bytes
                if not (known and known[0] == key):
                    known = key, np.asarray(np.memmap(path, np.uint8, "r", shape=key[1]))
                self._base = known
        return self._base[1] if self._base else None

    def _buckets(
        self, staging: Staging, layout: Layout, parts: Iterable[Part], tally: Tally, sent: Sent
    ) -> Iterator[Addressed]:
        settings = self._plan.config.weights
        base = self._base_image(staging) if settings.deltas else None
        own = {self.node} & staging.stores.keys() if settings.deltas else set()  # the next base
        size = settings.bucket_mib << 20

        @cache
        def wanting(*wanted: bool) -> Nodes:
            groups = (nodes for (nodes, _), yes in zip(staging.needs, wanted, strict=True) if yes)
            return Nodes(own.union(*groups))

        def nodes_of(cell: int) -> Nodes:
            return wanting(*(mask[cell] for _, mask in staging.needs))

        def finish(filling: Filling) -> Checked:
            checked = blocks.check(filling, layout)
            if base is None or not checked.kind.nodes:
                return checked
            return checked._replace(block=deltas.encode(checked.block, base))

        def checked_blocks() -> Iterator[Checked]:
            for checked in map_ahead(finish, blocks.fill(parts, layout, nodes_of, block), ahead):
                tally.add(checked)
                sent.read += int(checked.sizes.sum())
                if checked.kind.nodes:
                    yield checked

        with reading():
            first = list(islice(parts := iter(parts), 1))
        on_gpu, parts = any(part.tensor.is_cuda for part in first), chain(iter(first), parts)
        del first
        # On a GPU, one bucket's room holds the blocks in flight, and two for each set of nodes.
        block = size // (8 + 2 * len(staging.needs)) if on_gpu else min(size // 8, BLOCK_BYTES)
        ahead = GPU_THREADS if on_gpu else min(2 * CORES, size // block)
        for nodes, some in _grouped(checked_blocks(), size):
            bucket = Bucket.of(some, 0 if base is None else staging.base)
            sent.bytes += len(bucket.data)
            sent.received.update(dict.fromkeys(nodes, len(bucket.data)))
            yield nodes, bucket


def _grouped(checked: Iterable[Checked], size: int) -> Iterator[tuple[Nodes, list[Block]]]:
    """Into buckets of up to `size` bytes. Deltas go sooner, so that the link has work meanwhile."""
    waiting, loads = defaultdict[Nodes, list[Block]](list), Counter[Nodes]()
    for (nodes, *_), block, _, sizes, _ in checked:
        if torch.is_tensor(block.data):
            yield nodes, [block]
            continue
        load = max(len(block.data), int(sizes.sum()) // 8)
        if waiting[nodes] and loads[nodes] + load > size:
            del loads[nodes]
            yield nodes, waiting.pop(nodes)
        waiting[nodes].append(block)
        loads[nodes] += load
    yield from waiting.items()


def _pipe(
    buckets: Iterable[Addressed],
    route: Callable[[Nodes, Bucket], list[tuple[Transport, Bucket]]],
    deliver: Deliver,
    unconfirmed: deque[Addressed],
) -> None:
    """The next bucket is made while the last ones travel."""
    in_flight: deque[tuple[ExitStack, Callable[[], int], int]] = deque()

    def confirm() -> None:
        sending, wait, required = in_flight.popleft()
        with sending:
            if wait() < required:
                raise TransportError("a store dropped out")
        unconfirmed.popleft()

    try:
        for addressed in buckets:
            unconfirmed.append(addressed)
            if len(in_flight) == BUCKETS_IN_FLIGHT:
                confirm()
            with ExitStack() as sending:
                ways, refs = route(*addressed), dict[str, BucketRef]()
                for transport, bucket in ways:
                    refs |= sending.enter_context(transport.send(bucket))
                # In a broadcast, the others would wait for a store that has dropped out.
                together = any(isinstance(way, CollectiveTransport) for way, _ in ways)
                wait = deliver(refs)
                in_flight.append((sending.pop_all(), wait, len(refs) * together))
        while in_flight:
            confirm()
    finally:
        for sending, wait, _ in in_flight:  # or one might be written after the image is sealed
            with suppress(TransportError, PublishRejected), sending:  # the first is on its way
                wait()


def _on_host(bucket: Bucket) -> Bucket:
    data = bucket.data
    return bucket._replace(data=data.cpu().numpy()) if torch.is_tensor(data) else bucket
