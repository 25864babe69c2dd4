"""Importing this file, before vLLM, gives the process an NVIDIA GPU whose memory is the host's."""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from itertools import product
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode

CAPABILITIES = {"H100": (9, 0), "B200": (10, 0)}
MEMORY = 80 << 30
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)

gpu = SimpleNamespace(name="H100", free=MEMORY)
"""Set its name before an engine starts."""

DRIVER_CALLS = """
    cuCtxGetCurrent cuCtxSetCurrent cuDeviceGetAttribute cuDevicePrimaryCtxRetain cuDriverGetVersion
    cuGetErrorString cuGetProcAddress_v2 cuMemAddressFree cuMemAddressReserve cuMemCreate
    cuMemGetAllocationGranularity cuMemMap cuMemRelease cuMemSetAccess cuMemUnmap
    cuPointerGetAttribute cuTensorMapEncodeTiled cuMemHostRegister_v2 cuMemHostUnregister
"""
IDLE_CALLS = """
    empty_cache reset_peak_memory_stats set_device set_device_index set_per_process_memory_fraction
    set_stream synchronize
"""


def answer(value=None):
    return lambda *_, **__: value


def load_driver():
    """vLLM's libraries link to it, and declare its operators. It agrees only to pin memory."""
    calls = (
        f"int {name}() {{ return {int('Host' not in name)}; }}" for name in DRIVER_CALLS.split()
    )
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/libcuda.so.1"
        build = ["cc", "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", library]
        subprocess.run(build, input="".join(calls), text=True, check=True)
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


class OnHost(TorchFunctionMode):
    """Whatever is asked for on the GPU, or in pinned memory, is made in ordinary memory."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function == torch.Tensor.is_cuda.__get__:
            return sys._getframe(1).f_globals["__name__"].startswith("vllm.")
        if function is torch.device and args and on_host(args[0]) is CPU:
            return CPU
        if function is torch.Tensor.to:
            args = [args[0], *map(on_host, args[1:])]
        if "device" in kwargs:
            kwargs["device"] = on_host(kwargs["device"])
        return function(*args, **kwargs)


def on_host(device):
    return CPU if type(device) is int or str(device).startswith("cuda") else device


class Queue(nullcontext):
    """A stream or an event. All work is done by the time that its call returns."""

    device, cuda_stream = CPU, 0

    def __init__(self, *_, **__):
        super().__init__(self)

    def __getattr__(self, name):
        return answer(True)


def properties(*_):
    major, minor = CAPABILITIES[gpu.name]
    sizes = {"total_memory": MEMORY, "multi_processor_count": 132, "is_integrated": False}
    return SimpleNamespace(name=gpu.name, major=major, minor=minor, **sizes)


def replace_runtime():
    cuda, accelerator = torch.cuda, torch.accelerator
    torch.Stream = torch.Event = cuda.Stream = cuda.Event = Queue
    cuda.stream = cuda.current_stream = accelerator.current_stream = Queue
    cuda.is_current_stream_capturing, torch.Tensor.record_stream = answer(False), answer()
    cuda.get_device_properties, cuda._is_in_bad_fork = properties, answer(False)
    accelerator.is_available, accelerator.device_count = answer(True), answer(8)
    accelerator.current_accelerator = answer(CPU)
    accelerator.current_device_index = cuda.current_device = answer(0)
    accelerator.get_memory_info = cuda.mem_get_info = lambda *_: (gpu.free, MEMORY)
    accelerator.memory_reserved = accelerator.memory_allocated = answer(0)
    accelerator.memory_stats = answer({})
    for module, name in product((cuda, accelerator), IDLE_CALLS.split()):
        if hasattr(module, name):
            setattr(module, name, answer())
    OnHost().__enter__()


def choose_cuda_platform():
    from vllm import platforms
    from vllm.platforms.interface import DeviceCapability

    platforms.builtin_platform_plugins["cuda"] = answer("vllm.platforms.cuda.NonNvmlCudaPlatform")
    platform = type(platforms.current_platform)
    platform.device_count = answer(8)
    platform.get_device_capability = lambda *_, **__: DeviceCapability(*CAPABILITIES[gpu.name])
    platform.get_accelerator_view_from_cpu_tensor = staticmethod(lambda tensor: tensor)
    platform.dispatch_key, platform.dist_backend = "CPU", "gloo"
    platform.get_device_communicator_cls = answer(
        "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    )
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # under which vLLM asks for no driver of Triton's
    import vllm.triton_utils  # noqa: F401

    del os.environ["CUDA_VISIBLE_DEVICES"]


os.environ.pop("VLLM_TARGET_DEVICE", None)
os.environ.update(TRITON_INTERPRET="1", TORCHDYNAMO_DISABLE="1")
# FlashInfer counts as having its kernels, so that neither it nor vLLM goes to fetch or build one.
os.environ.update(VLLM_HAS_FLASHINFER_CUBIN="1", FLASHINFER_CUDA_ARCH_LIST="9.0a 10.0a")
os.environ.update(FLASHINFER_NO_DOWNLOAD="1", FLASHINFER_DISABLE_JIT="1")
load_driver()
replace_runtime()
choose_cuda_platform()
