"""A broadcast from one trainer rank to several stores: NCCL between GPUs, and Gloo between CPUs.

The group is torch's bare process group, so it has nothing to do with the trainer's own. A store is
in one group for each rank that sends to it.
"""

import secrets
import socket
import threading
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fleet.environment import overriding
from fleet.sync.buckets import Bucket
from fleet.sync.transports import BucketRef, Receiver, TransportError, reporting

MOST_GROUPS = 512  # in a store. Beyond that it leaves the oldest, whose sender has probably ended
NCCL_BLOCKS = 4  # on the GPU, for each group. More would take memory and cores from its engine


class Rendezvous(NamedTuple):
    id: str
    host: str
    port: int
    size: int
    nccl: bool
    seconds: float


class Group:
    """Rank 0 sends. A bucket describes itself, so any call may receive the next."""

    def __init__(
        self, rendezvous: Rendezvous, rank: int, store: Any, device: torch.device, address: str
    ) -> None:
        self._device, self._timeout = device, timedelta(seconds=rendezvous.seconds)
        # On a shared stream, two stores that took two senders in opposite orders would deadlock.
        stream = torch.cuda.Stream(device) if rendezvous.nccl else None
        self._on_own_stream = partial(torch.cuda.stream, stream) if stream else nullcontext
        kind: Any = getattr(dist, "ProcessGroupNCCL" if rendezvous.nccl else "ProcessGroupGloo")
        options = kind.Options() if rendezvous.nccl else kind._Options()
        options._timeout = self._timeout
        if rendezvous.nccl:
            options.config.blocking = 0  # or joining would have no deadline
            options.config.max_ctas = NCCL_BLOCKS
        else:
            options._devices = [kind.create_device(hostname=address)]
        # At a timeout NCCL's watchdog would end the process. With this it ends only the group.
        with overriding({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"} if rendezvous.nccl else {}):
            self._group = kind(store, rank, rendezvous.size, options)

    def send(self, bucket: Bucket) -> None:
        with warnings.catch_warnings(action="ignore"):  # that it is read-only: we only read it
            header, data = map(torch.as_tensor, bucket)
        with self._on_own_stream():
            for tensor in torch.tensor([len(header), len(data)]), header, data:
                self._broadcast(tensor.to(self._device))

    def receive(self) -> Bucket:
        header_size, data_size = self._take(2, torch.int64).tolist()
        header = self._take(header_size, torch.int64).numpy()
        return Bucket(header, self._take(data_size, torch.uint8).numpy())

    def abandon(self) -> None:
        self._group.abort()

    def _take(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        with self._on_own_stream():
            self._broadcast(tensor := torch.empty(size, dtype=dtype, device=self._device))
            return tensor.cpu()

    def _broadcast(self, tensor: torch.Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, self._timeout
        self._group.broadcast([tensor], options).wait(self._timeout)  # NCCL blocks only if timed


@dataclass
class Membership:
    lock: threading.Lock = field(default_factory=threading.Lock)
    joined: bool = False
    group: Group | None = None
    """A group that fails is not tried again."""


class CollectiveRef(NamedTuple):
    rendezvous: Rendezvous
    rank: int

    def fetch(self, receiver: Receiver) -> Bucket:
        with receiver.lock:
            known = receiver.memberships
            known[self.rendezvous] = member = known.pop(self.rendezvous, None) or Membership()
            if len(known) > MOST_GROUPS:
                del known[next(iter(known))]
        with member.lock, _reporting():
            if not member.joined:
                member.joined = True
                member.group = self._join()
            if not (group := member.group):
                raise TransportError("the broadcast failed on an earlier bucket")
            try:
                return group.receive()
            except RuntimeError:
                member.group = None
                group.abandon()
                raise

    def _join(self) -> Group:
        # A store reserves no GPU. It borrows a bucket's room on its node's first.
        rendezvous = self.rendezvous
        sender = rendezvous.host, rendezvous.port
        device = torch.device("cuda:0" if rendezvous.nccl else "cpu")
        timeout = timedelta(seconds=rendezvous.seconds)
        # torch would keep trying a port that a firewall blocks, for far longer than its timeout.
        with socket.create_connection(sender, rendezvous.seconds / 2) as connection:
            address = connection.getsockname()[0]  # that of the interface which reaches the sender
        store = dist.PrefixStore(rendezvous.id, dist.TCPStore(*sender, timeout=timeout))
        return Group(rendezvous, self.rank, store, device, address)


class CollectiveTransport:
    """For one set of stores. After a failure, or when the set changes, make another."""

    def __init__(self, nodes: Iterable[str], host: str, seconds: float, *, nccl: bool) -> None:
        self._nodes = list(nodes)
        listener = socket.create_server((host, 0))
        port, timeout = listener.getsockname()[1], timedelta(seconds=seconds)
        size = len(self._nodes) + 1
        rendezvous = Rendezvous(secrets.token_hex(8), host, port, size, nccl, seconds)
        store = dist.TCPStore(
            host, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
        )
        device = torch.device("cuda", torch.cuda.current_device()) if nccl else torch.device("cpu")
        self._rendezvous, self._thread = rendezvous, ThreadPoolExecutor(1)
        self._group = self._thread.submit(
            Group, rendezvous, 0, dist.PrefixStore(rendezvous.id, store), device, host
        )

    @contextmanager
    def send(self, bucket: Bucket) -> Iterator[dict[str, BucketRef]]:
        sending = self._thread.submit(lambda: self._group.result().send(bucket))
        yield {node: CollectiveRef(self._rendezvous, i) for i, node in enumerate(self._nodes, 1)}
        with _reporting():
            sending.result(2 * self._rendezvous.seconds)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._group.done() and not self._group.cancelled() and not self._group.exception():
            self._group.result().abandon()


def _reporting() -> AbstractContextManager[None]:
    return reporting("the broadcast failed", RuntimeError, OSError)
