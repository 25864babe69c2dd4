"""vLLM's Ray executor for a CPU replica that spans nodes. Upstream's wants a GPU for each rank."""

import os
from typing import Any

import ray
from vllm.platforms import current_platform
from vllm.v1.executor import ray_executor_v2 as upstream

from fleet.cluster import ray_private

READ_ON_IMPORT = ("OMP_NUM_THREADS", "TORCHDYNAMO_DISABLE")


class CpuRayWorker(upstream.RayWorkerProc):
    def get_node_and_physical_gpu_ids(self) -> tuple[str, list[int]]:
        os.environ["VLLM_HOST_IP"] = ray.util.get_node_ip_address()
        return ray.get_runtime_context().get_node_id(), []


class CpuRayExecutor(upstream.RayExecutorV2):
    def _init_executor(self) -> None:
        current_platform.ray_device_key = "CPU"  # by which it finds each rank's bundle
        upstream.RayWorkerProc = CpuRayWorker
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
