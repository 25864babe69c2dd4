"""The executors of a CPU replica that has several ranks, on one node or across nodes.

Ray's workers import this file before they have the replica's environment. So the fleet's worker
module, which reads that environment when it is imported, is not imported at the top.
"""

import os
from importlib import import_module
from typing import Any

import ray
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2, RayWorkerProc

from fleet.cluster import ray_private

READ_ON_IMPORT = ("OMP_NUM_THREADS", "TORCHDYNAMO_DISABLE")


class ForkingExecutor(MultiprocExecutor):
    """Forks its workers, as vLLM does on GPUs, so that they share its imports and their memory.

    On a CPU vLLM spawns them in order to pin each to its own cores, which the fleet turns off.
    """

    def _init_executor(self) -> None:
        for module in "vllm.v1.worker.cpu_worker", "fleet.engine.worker":
            import_module(module)  # once here, and not in every rank
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
        super()._init_executor()


class CpuRayWorker(RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        os.environ["VLLM_HOST_IP"] = ray.util.get_node_ip_address()
        return ray.get_runtime_context().get_node_id(), []


class CpuRayExecutor(RayExecutorV2):
    """vLLM's Ray executor, without its need of a GPU for each rank."""

    def _init_executor(self) -> None:
        from fleet.engine.private import run_ray_workers_on_cpus

        run_ray_workers_on_cpus(CpuRayWorker)
        # Where a machine runs several Ray nodes, a driver would otherwise join the head.
        runtime_env, node = self.parallel_config.ray_runtime_env, os.environ["VLLM_HOST_IP"]
        ray_private.join_from(node, os.environ["RAY_ADDRESS"], runtime_env)
        super()._init_executor()

    def _build_runtime_env(self) -> dict[str, Any]:
        runtime_env: dict[str, Any] = super()._build_runtime_env()
        runtime_env["env_vars"] |= {n: os.environ[n] for n in READ_ON_IMPORT if n in os.environ}
        return runtime_env

    @staticmethod
    def _get_actor_resource_kwargs() -> dict[str, Any]:
        return {}
