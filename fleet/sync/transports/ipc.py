"""From the trainer's GPU to the store on its own node, by CUDA IPC. Only a handle travels."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import reduce_tensor

from fleet.sync.buckets import Bucket
from fleet.sync.transports import BucketRef, Receiver, reporting

DEVICE_ARGUMENT = 6  # of torch's rebuild_cuda_tensor


class IpcRef(NamedTuple):
    header: Any
    handle: tuple[Any, ...]
    gpu: str
    """Its UUID, since each process numbers the GPUs that it sees."""

    def fetch(self, receiver: Receiver) -> Bucket:
        with reporting("CUDA IPC failed", RuntimeError, ValueError):
            rebuild, (*arguments,) = self.handle
            gpus = [_uuid(index) for index in range(torch.cuda.device_count())]
            arguments[DEVICE_ARGUMENT] = gpus.index(self.gpu)
            return Bucket(self.header, rebuild(*arguments).cpu().numpy())


class IpcTransport:
    def __init__(self, nodes: Iterable[str]) -> None:
        self._nodes = list(nodes)

    @contextmanager
    def send(self, bucket: Bucket) -> Iterator[dict[str, BucketRef]]:
        with reporting("CUDA IPC failed", RuntimeError):
            ref = IpcRef(bucket.header, reduce_tensor(bucket.data), _uuid(bucket.data.device))
        yield dict.fromkeys(self._nodes, ref)

    def close(self) -> None:
        pass


def _uuid(device: Any) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)
