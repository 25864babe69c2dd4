"""The GPU's virtual memory: what is not mapped cannot be touched, and a sleep destroys weights."""

import ctypes
import gc
import mmap
from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from vllm.device_allocator.cumem import CuMemAllocator
from vllm.utils import vmm_driver
from vllm.utils.extensible_tensor import ExtensibleTensor
from vllm.v1.worker import extensible_kv_cache

from tests.support.rehearsal.device import CUDA, answer, gpu

PROT_NONE, MAP_FIXED = 0, 0x10
GARBAGE = 0xFF  # NaN, in every float

reserved = []

_mmap = ctypes.CDLL(None).mmap
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_mmap.restype = ctypes.c_void_p


def _pages(address, size, access):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | (MAP_FIXED if address else 0)
    return _mmap(address, size, access, flags, -1, 0)


class Driver:
    """For the extensible KV cache. Touching a page that is only reserved ends the process."""

    def granularity(self, device):
        return mmap.PAGESIZE

    def reserve(self, size):
        address = _pages(None, size, PROT_NONE)
        reserved.append(range(address, address + size))
        return address

    def map(self, address, size, handle):
        ctypes.memset(_pages(address, size, mmap.PROT_READ | mmap.PROT_WRITE), GARBAGE, size)
        gpu.free -= size

    def unmap(self, address, size):
        _pages(address, size, PROT_NONE)
        gpu.free += size

    def uint8_tensor(self, address, size, device):
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)

    ensure_context = unusable_runtime_reason = answer()
    create = set_access = release = free_reserved = answer()


class Allocator:
    """For vLLM's sleep backend. It loses all that the real one may lose."""

    def __init__(self):
        self._tags = {}
        self._backups = {}

    @contextmanager
    def use_memory_pool(self, tag):
        before = _storages()
        yield
        self._tags = dict.fromkeys(_storages() - before, tag) | self._tags

    def sleep(self, offload_tags, discardable):
        for tag, storage in self._pooled():
            lost = tag not in offload_tags or (
                tag == "weights" and storage.data_ptr() in discardable
            )
            self._backups[storage] = None if lost else storage.clone()
            storage.fill_(GARBAGE)

    def wake_up(self, tags):
        while self._backups:
            storage, backup = self._backups.popitem()
            storage.fill_(GARBAGE) if backup is None else storage.copy_(backup)

    def _pooled(self):
        for reference, tag in self._tags.items():
            if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
                yield tag, storage


def _storages():
    """Those that torch allocated. The extensible KV cache is not among them."""
    tensors = (one for one in gc.get_objects() if issubclass(type(one), torch.Tensor))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu)
    own = (one for one in storages if not any(one.data_ptr() in span for span in reserved))
    return set(map(StorageWeakRef, own))


vmm_driver.CudaVmmDriver = Driver
CuMemAllocator.get_instance = answer(Allocator())
extensible_kv_cache.ExtensibleTensor = lambda size, device, **rest: ExtensibleTensor(
    size, CUDA, **rest
)
