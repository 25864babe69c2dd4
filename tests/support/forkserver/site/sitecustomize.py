"""Python imports this as it starts. If the process is a worker, the fork server runs it instead.

This process then stays as the worker's stand-in: it passes signals on, and ends as the worker does.
"""

import os
import signal
import sys

WORKERS = (
    "ray/_private/workers/default_worker.py",
    "from multiprocessing.spawn import spawn_main",  # vLLM's engine core
    "vllm.model_executor.models.registry",  # vLLM's first look at an architecture
)
DRIVERS = ("fleet run", "fleet drill", "tests.support.on_hosts")
"""As `python` is given them. The `fleet` script always starts an ordinary process."""
UNUSED = ("ray/_private/log_monitor.py", "ray/autoscaler/_private/monitor.py")
"""No test streams logs to its driver or autoscales, so these only wait for Ray to end them."""


def hand_over(folder):
    import pickle
    import socket

    inherited = [int(fd) for fd in os.listdir("/proc/self/fd")]
    inherited = [fd for fd in inherited if os.path.lexists(f"/proc/self/fd/{fd}")]
    request = {
        "pid": os.getpid(),
        "program": sys.orig_argv[-len(sys.argv)],
        "argv": sys.argv,
        "path": sys.path,
        "environment": dict(os.environ),
        "descriptors": inherited,
    }
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(f"{folder}/socket")
        socket.send_fds(server, [pickle.dumps(request)], inherited)
        worker = int(server.recv(32))
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda number, _: os.kill(worker, number))
        for descriptor in inherited:
            os.close(descriptor)
        status = int(server.recv(32))
    os._exit(status if status >= 0 else 128 - status)  # as a shell reports a signal


if folder := os.environ.get("TESTS_FORK_SERVER"):
    program = sys.orig_argv[-len(sys.argv)]
    command = " ".join([program, *sys.argv[1:]])
    if any(worker in program for worker in WORKERS) or command.startswith(DRIVERS):
        hand_over(folder)
    while program.endswith(UNUSED):
        signal.pause()
