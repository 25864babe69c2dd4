"""A broadcast to every store at once: NCCL between GPUs, and Gloo between CPUs.

The group is torch's bare process group, so it has nothing to do with the trainer's own.
"""

import os
import secrets
import socket
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any, NamedTuple
from unittest.mock import patch

import ray
import torch
import torch.distributed as dist

from fleet.errors import describe
from fleet.sync.buckets import Bucket
from fleet.sync.transports import Inbox, Parcel, Undelivered


class Meeting(NamedTuple):
    id: str
    host: str
    port: int
    size: int
    nccl: bool
    seconds: float


class Group:
    """Rank 0 sends. A bucket describes itself, so any call may receive the next."""

    def __init__(self, meeting: Meeting, rank: int, store: Any, device: torch.device) -> None:
        self._device, self._timeout = device, timedelta(seconds=meeting.seconds)
        kind: Any = getattr(dist, "ProcessGroupNCCL" if meeting.nccl else "ProcessGroupGloo")
        options = kind.Options() if meeting.nccl else kind._Options()
        options._timeout = self._timeout
        if meeting.nccl:
            options.config.blocking = 0  # or joining would have no deadline
        else:
            options._devices = [kind.create_device(hostname=own_address(meeting.host))]
        # At a timeout NCCL's watchdog would end the process. With this it ends only the group.
        with (
            patch.dict(os.environ, TORCH_NCCL_ASYNC_ERROR_HANDLING="2")
            if meeting.nccl
            else nullcontext()
        ):
            self._group = kind(store, rank, meeting.size, options)

    def send(self, bucket: Bucket) -> None:
        header = torch.from_numpy(bucket.header())
        with warnings.catch_warnings(action="ignore"):  # that it is read-only: we only read it
            data = torch.from_numpy(bucket.data)
        for tensor in torch.tensor([len(header), len(data)]), header, data:
            self._broadcast(tensor.to(self._device))

    def receive(self) -> Bucket:
        header_size, data_size = self._take(2, torch.int64).tolist()
        header = self._take(header_size, torch.int64).tolist()
        return Bucket.of(header, self._take(data_size, torch.uint8).numpy())

    def abandon(self) -> None:
        self._group.abort()

    def _take(self, size: int, dtype: torch.dtype) -> torch.Tensor:
        self._broadcast(tensor := torch.empty(size, dtype=dtype, device=self._device))
        return tensor.cpu()

    def _broadcast(self, tensor: torch.Tensor) -> None:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = 0, self._timeout
        self._group.broadcast([tensor], options).wait(self._timeout)  # NCCL blocks only if timed


class CollectiveParcel(NamedTuple):
    meeting: Meeting
    rank: int

    def collect(self, inbox: Inbox) -> Bucket:
        with inbox.lock, _reporting():
            if self.meeting not in inbox.groups:
                inbox.groups = {self.meeting: None}  # a group that fails is not tried again
                inbox.groups[self.meeting] = self._join()
            group: Group | None = inbox.groups[self.meeting]
            if group is None:
                raise Undelivered("the broadcast was abandoned")
            try:
                return group.receive()
            except RuntimeError:
                inbox.groups[self.meeting] = None
                group.abandon()
                raise

    def _join(self) -> Group:
        # A store reserves no GPU. It borrows a bucket's room on its node's first.
        meeting, device = self.meeting, torch.device("cuda:0" if self.meeting.nccl else "cpu")
        timeout = timedelta(seconds=meeting.seconds)
        # torch would keep trying a port that a firewall blocks, for far longer than its timeout.
        socket.create_connection((meeting.host, meeting.port), meeting.seconds / 2).close()
        store = dist.TCPStore(meeting.host, meeting.port, timeout=timeout)
        return Group(meeting, self.rank, dist.PrefixStore(meeting.id, store), device)


class CollectiveTransport:
    """For one set of stores. After a failure, or when the set changes, make another."""

    def __init__(self, nodes: Iterable[str], host: str, seconds: float, *, nccl: bool) -> None:
        self._nodes = list(nodes)
        listener = socket.create_server((host, 0))
        port, timeout = listener.getsockname()[1], timedelta(seconds=seconds)
        meeting = Meeting(secrets.token_hex(8), host, port, len(self._nodes) + 1, nccl, seconds)
        store = dist.TCPStore(
            host, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
        )
        device = torch.device("cuda", torch.cuda.current_device()) if nccl else torch.device("cpu")
        self._meeting, self._thread = meeting, ThreadPoolExecutor(1)
        self._group = self._thread.submit(
            Group, meeting, 0, dist.PrefixStore(meeting.id, store), device
        )

    @contextmanager
    def post(self, bucket: Bucket) -> Iterator[dict[str, Parcel]]:
        sending = self._thread.submit(lambda: self._group.result().send(bucket))
        yield {node: CollectiveParcel(self._meeting, i) for i, node in enumerate(self._nodes, 1)}
        with _reporting():
            sending.result(2 * self._meeting.seconds)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        if self._group.done() and not self._group.cancelled() and not self._group.exception():
            self._group.result().abandon()


def own_address(peer: str) -> str:
    return ray.util.get_node_ip_address() if ray.is_initialized() else peer


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise Undelivered(f"the broadcast failed: {describe(error)}") from error
