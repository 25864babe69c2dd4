"""The executor of a CPU replica that has several ranks."""

import os

import vllm.v1.worker.cpu_worker  # noqa: F401  (imported once here, and not in every rank)
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

import fleet.engine.worker  # noqa: F401


class ForkingExecutor(MultiprocExecutor):
    """Forks its workers, as vLLM does on GPUs, so that they share its imports and their memory.

    On a CPU vLLM spawns them in order to pin each to its own cores, which the fleet turns off.
    """

    def _init_executor(self) -> None:
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        super()._init_executor()
