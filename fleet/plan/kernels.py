"""Fit a plan to a generation of GPUs: each pool's kernels, and its weights' size under them."""

from dataclasses import replace

from packaging.version import Version

from fleet.errors import ConfigError
from fleet.plan import installed, memory
from fleet.plan.planner import Plan
from fleet.profiles import PROFILES
from fleet.profiles.selection import Target

AMPERE = 80
NEWEST_VLLM = "0.36"


def vllm_version() -> str:
    """The one to plan for: that of this machine, if it could run on GPUs."""
    version = installed.vllm_version()
    return version if version and installed.device_of(version) == "cuda" else NEWEST_VLLM


def choose(plan: Plan, capability: int) -> Plan:
    """For GPUs of this compute capability, such as 90. Raises ConfigError if a pool cannot run."""
    if capability < AMPERE:
        raise ConfigError(f"device: BF16 needs a GPU of SM{AMPERE} or later, not SM{capability}")
    target = Target(capability, Version(vllm_version()).release)
    pools = []
    for pool in plan.pools:
        profile, shape = PROFILES[pool.profile], pool.model.shape
        if not profile.accepts(shape):  # a frozen pool, on the kernels of its checkpoint's format
            pools.append(pool)
            continue
        kernels = profile.kernels_on(f"pools.{pool.name}", shape, pool.engine, target)
        weight_bytes = memory.weights(shape, kernels.expert_scale, kernels.dense_scale)
        pools.append(replace(pool, kernels=kernels.text, weight_bytes=weight_bytes))
    return replace(plan, pools=pools)
