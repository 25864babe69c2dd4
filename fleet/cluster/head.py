"""A script that runs a private Ray cluster until its standard input closes.

That happens however the driver ends. The cluster has a process of its own because `ray.init` would
move the driver out of the terminal's process group, where Ctrl-C under `make` no longer reaches it.
"""

import ctypes
import logging
import math
import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

OBJECT_STORE_BYTES = 1 << 30  # only buckets in flight pass through it
PR_SET_CHILD_SUBREAPER = 36


def main(cpus: float) -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphaned engines become our children
    with tempfile.TemporaryDirectory(prefix="fleet-ray-") as home:
        # Without this file a head queries cloud metadata addresses, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = home
        import ray

        try:
            ray.init(
                address="local",
                num_cpus=max(len(os.sched_getaffinity(0)), math.ceil(cpus)),
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.WARNING,
            )
            # The kernel reaps the orphans. Only now, or Ray's processes would inherit this.
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            print(ray.get_runtime_context().gcs_address, flush=True)
            sys.stdin.read()
        finally:
            ray.shutdown()
            _kill_descendants()


def _kill_descendants() -> None:
    for _ in range(5):  # one may have forked between the listing and the kill
        descendants = psutil.Process().children(recursive=True)
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=5)


if __name__ == "__main__":
    main(float(sys.argv[1]))
