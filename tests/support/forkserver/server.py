"""Imports vLLM once, and forks a worker for each request, until its standard input closes."""

import atexit
import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import setproctitle

# Nothing of fleet's, so that each worker still has to find our plugin for itself.
PRELOADED = [
    "torch.distributed.fsdp",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.v1.engine.async_llm",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu_worker",
]
# These import numba, beside which vLLM's search for its Triton kernels fails.
AFTER_THE_SEARCH = ["numba.cpython.charseq", "vllm.models.kimi_k3.nvidia.model"]
MAX_BYTES, MAX_DESCRIPTORS = 1 << 20, 200


def preload():
    """All but Ray, which reads its cluster's settings from the environment as it is imported."""
    setproctitle.getproctitle()  # it finds the room for a title only in an untouched environment
    gc.disable()
    sys.modules["ray"] = None
    for name in PRELOADED:
        importlib.import_module(name)
    if os.environ["TORCHDYNAMO_DISABLE"] == "1":  # the tests that compile bring their own Triton
        # Each rank would search all modules for kernels to replace, which takes over a second.
        platform = type(importlib.import_module("vllm.platforms").current_platform)
        platform.register_triton_kernel_overrides()
        platform.register_triton_kernel_overrides = staticmethod(lambda: None)
        for name in AFTER_THE_SEARCH:
            importlib.import_module(name)
        importlib.import_module("numba").njit(lambda: 0)()  # its first call takes over a second
    del sys.modules["ray"], sys.modules["vllm.v1.executor.ray_utils"]  # which found no Ray
    del sys.modules["vllm.v1.executor"].ray_utils
    # An idle rank would spin for a second, on a core that the other ranks need.
    queues = importlib.import_module("vllm.distributed.device_communicators.shm_broadcast")
    queues.SpinCondition = partial(queues.SpinCondition, busy_loop_s=0)
    gc.freeze()  # or each worker's collector would touch, and so copy, every page
    gc.unfreeze = lambda: None  # vLLM calls it as it stops
    gc.enable()


def fork_for_each_caller(listener):
    """Returns only in a child, with its caller."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps them
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        caller, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return caller
        caller.close()
    os._exit(0)


def watch(worker, caller, link):
    """Reports how the worker ends. If its stand-in is killed first, so are it and its children."""
    try:
        link.symlink_to(str(worker))
        with suppress(ConnectionError):
            caller.send(b"%d" % worker)
        if caller in select.select([caller, os.pidfd_open(worker)], [], [])[0]:
            for process in [root := psutil.Process(worker), *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        caller.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]))
    finally:
        link.unlink(missing_ok=True)
        os._exit(0)


def take_over(request, descriptors):
    """Take on what a new process would have inherited from the stand-in."""
    import numpy
    import torch

    os.setpgid(0, 0)  # Ray kills a worker's whole group
    os.chdir(f"/proc/{request['pid']}/cwd")
    with open(f"/proc/{request['pid']}/ns/net") as network:  # the tests' hosts each have their own
        if not os.path.samefile(network.name, "/proc/self/ns/net"):
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
    above = max(*descriptors, *request["descriptors"]) + 1
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, above) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, request["descriptors"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv, sys.path[:] = request["argv"], request["path"]
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", os.cpu_count())))
    numpy.random.seed()


def run(program):
    """As Python would, for each way of naming a program."""
    sys.modules["__main__"] = main = type(sys)("__main__")
    if sys.argv[0] == "-c":
        sys.path.insert(0, "")
        exec(program, vars(main))
    elif sys.argv[0] == "-m":
        sys.path.insert(0, os.getcwd())
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        import ray  # for its worker. Its own setproctitle finds no room for a title in a fork

        ray._raylet.setproctitle = setproctitle.setproctitle
        sys.path.insert(0, os.path.dirname(program))
        runpy.run_path(program, run_name="__main__")


def main(folder, listener):
    preload()
    caller = fork_for_each_caller(listener)
    message, descriptors, *_ = socket.recv_fds(caller, MAX_BYTES, MAX_DESCRIPTORS)
    request = pickle.loads(message)
    if worker := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        watch(worker, caller, folder / str(request["pid"]))
    caller.close()
    take_over(request, descriptors)
    status = 0
    try:
        run(request["program"])
    except SystemExit as exit:
        status = exit.code or 0
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)  # taking thousands of modules apart would cost seconds


if __name__ == "__main__":
    main(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
