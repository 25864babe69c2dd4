"""What the cluster's nodes have: their GPUs, and their software."""

from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fleet.errors import FleetError, describe
from fleet.plan import Plan, installed
from fleet.profiles import PROFILES

PROBE_SECONDS = 120


def on_node(node: str) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def gpus_by_node() -> dict[str, int]:
    nodes = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU"))
    return {node["NodeID"]: int(node["Resources"]["GPU"]) for node in nodes}


def kinds_of_gpu(nodes: set[str]) -> set[tuple[int, int]]:
    """The memory and the compute capability of each kind of GPU that these nodes' Ray may use."""
    # A worker that has initialized CUDA must not be reused: it could not be confined to one GPU.
    return {gpu for own in _ask(nodes, ray.remote(max_calls=1)(_gpus)).values() for gpu in own}


def _gpus() -> list[tuple[int, int]]:
    import torch

    gpus = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    if not gpus:
        raise FleetError("Ray counts a GPU there, and torch finds none")
    return [(gpu.total_memory, 10 * gpu.major + gpu.minor) for gpu in gpus]


def check_software(nodes: set[str], plan: Plan | None = None) -> None:
    """Every node needs the driver's fleet. With a plan, all need one vLLM that suits it."""
    found = _ask(nodes, ray.remote(_versions))
    profiles = [pool.profile for pool in plan.pools] if plan else []
    compare_software(found, installed.fleet_version(), plan.device if plan else None, profiles)


def _ask(nodes: set[str], probe: Any) -> dict[str, Any]:
    """Each node's answer, under its name for messages."""
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    probes = {node: probe.options(num_cpus=0, **on_node(node)).remote() for node in nodes}
    found = {}
    for node, reference in probes.items():
        label = f"node {addresses[node]} ({node[:8]})"
        try:
            found[label] = ray.get(reference, timeout=PROBE_SECONDS)
        except RayError as error:
            cause = describe(getattr(error, "cause", error))
            raise FleetError(f"{label} cannot run fleet: {cause}") from error
    return found


def _versions() -> tuple[str, str | None]:
    return installed.fleet_version(), installed.vllm_version()


def compare_software(
    found: Mapping[str, tuple[str, str | None]], ours: str, device: str | None, profiles: list[str]
) -> None:
    first, (_, first_vllm) = next(iter(found.items()))
    for node, (fleet, vllm) in found.items():
        if fleet != ours:
            raise FleetError(f"{node} has fleet {fleet}, but the driver has {ours}")
        if device is None:
            continue
        if vllm is None or installed.device_of(vllm) != device:
            raise FleetError(f"{node} needs a {device} build of vLLM, and has {vllm or 'none'}")
        if vllm != first_vllm:
            raise FleetError(f"{node} has vLLM {vllm}, but {first} has {first_vllm}")
        for profile in profiles:
            if objection := PROFILES[profile].vllm_objection(vllm):
                raise FleetError(f"{node}: {objection}")
