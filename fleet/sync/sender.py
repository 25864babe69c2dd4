"""The trainer's side of staging: weights become buckets or deltas, and travel to every store."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import ray

from fleet.errors import PublishRejected
from fleet.plan import Plan
from fleet.runs import records
from fleet.sync import deltas
from fleet.sync.buckets import Bucket, Bytes, pack
from fleet.sync.staging import Sent, Staging
from fleet.sync.transports import BucketRef, Transport, TransportError
from fleet.sync.transports.directory import DirectoryTransport
from fleet.sync.transports.object_store import ObjectStoreTransport

BUCKETS_IN_FLIGHT = 2

Deliver = Callable[[dict[str, BucketRef]], Callable[[], int]]
"""Has each store fetch a bucket. What it returns waits, and says how many still take part."""


class Sender:
    def __init__(self, plan: Plan, run_dir: Path) -> None:
        self._plan, self._run_dir = plan, run_dir
        self._seconds = plan.config.timeouts.reload / 2  # within the coordinator's wait
        self._far: dict[str, int] = {}
        self._transport: Transport | None = None
        self._failed_for: dict[str, int] | None = None

    def send(self, staging: Staging, pieces: Iterable[tuple[int, Bytes]], deliver: Deliver) -> Sent:
        """The sender's own node always takes its buckets from shared memory."""
        far = {node: store for node, store in staging.stores.items() if node != staging.sender}
        sent, near = Sent(transport=self._choose(far)), staging.stores.keys() - far.keys()
        everywhere = ObjectStoreTransport(staging.stores, self._seconds)
        route: list[Transport] = [everywhere]
        if sent.transport != "object_store":
            route = [ObjectStoreTransport(near, self._seconds), self._open(sent.transport, far)]
        buckets = self._buckets(staging, pieces, sent)
        unconfirmed: deque[Bucket] = deque()
        try:
            try:
                _pipe(buckets, route, deliver, unconfirmed)
            except TransportError as failure:
                self.close()
                sent.failure, self._failed_for = str(failure), far
                for rest in unconfirmed, buckets:  # writing a bucket twice does no harm
                    _pipe(rest, [everywhere], deliver, deque())
        except BaseException as error:
            self.close()  # a group that was left in mid-bucket is out of step
            if isinstance(error, TransportError):
                raise PublishRejected(str(error)) from error
            raise
        return sent

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = None

    def _choose(self, far: dict[str, int]) -> str:
        wanted = self._plan.config.weights.transport
        if not far or far == self._failed_for:
            return "object_store"
        if wanted == "auto":  # with several nodes to reach, a broadcast spares the sender's link
            return "collective" if len(far) > 1 else "object_store"
        return wanted

    def _open(self, name: str, far: dict[str, int]) -> Transport:
        if self._transport and far == self._far:
            return self._transport
        self.close()
        self._far = far
        if name == "directory":
            self._transport = DirectoryTransport(far, self._run_dir / records.OUTBOX)
        else:
            import torch

            from fleet.sync.transports.collective import CollectiveTransport

            asked = self._plan.config.weights.transport == "collective"  # NCCL is unproven
            nccl = asked and self._plan.device == "cuda" and torch.cuda.is_available()
            host = ray.util.get_node_ip_address()
            self._transport = CollectiveTransport(far, host, self._seconds, nccl=nccl)
        return self._transport

    def _buckets(
        self, staging: Staging, pieces: Iterable[tuple[int, Bytes]], sent: Sent
    ) -> Iterator[Bucket]:
        settings, mark = self._plan.config.weights, staging.base
        with _opened(staging.base_path if settings.deltas else None) as base:
            encode = pack if base is None else partial(deltas.encode, base=base, fingerprint=mark)
            for bucket in encode(pieces, settings.bucket_mib << 20):
                sent.bytes += len(bucket.data)
                yield bucket


def _pipe(
    buckets: Iterable[Bucket], route: list[Transport], deliver: Deliver, unconfirmed: deque[Bucket]
) -> None:
    """The next bucket is made while the last ones travel."""
    in_flight: deque[tuple[ExitStack, Callable[[], int], int]] = deque()

    def confirm() -> None:
        sending, wait, stores = in_flight.popleft()
        with sending:
            if wait() < stores and len(route) > 1:  # the others would wait for it in a broadcast
                raise TransportError("a store dropped out")
        unconfirmed.popleft()

    try:
        for bucket in buckets:
            unconfirmed.append(bucket)
            if len(in_flight) == BUCKETS_IN_FLIGHT:
                confirm()
            with ExitStack() as sending:
                refs = [sending.enter_context(transport.send(bucket)) for transport in route]
                wait = deliver({node: ref for some in refs for node, ref in some.items()})
                in_flight.append((sending.pop_all(), wait, sum(map(len, refs))))
        while in_flight:
            confirm()
    finally:
        for sending, wait, _ in in_flight:  # or one might be written after the image is sealed
            with suppress(TransportError, PublishRejected), sending:  # the first is on its way
                wait()


@contextmanager
def _opened(path: str | None) -> Iterator[int | None]:
    """None if the store that held the base has gone meanwhile."""
    if not (path and os.path.exists(path)):
        yield None
        return
    with open(path, "rb") as image:
        yield image.fileno()
