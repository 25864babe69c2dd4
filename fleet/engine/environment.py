"""The environment variables under which a replica's engine runs."""

import os
import sysconfig
from pathlib import Path

from fleet.config.environment import LOOPBACK
from fleet.engine import plugin
from fleet.plan import Plan, PoolPlan
from fleet.plan.installed import threads_each
from fleet.profiles import PROFILES
from fleet.types import MAX_STOP_LENGTH, MAX_STOPS


def required_variables(plan: Plan) -> dict[str, str]:
    variables = {
        "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
        "VLLM_RAISE_ON_LOGIT_NANS": "0",  # it would kill the engine, where we want a count
        "VLLM_RELOAD_MODE": "layerwise",  # 0.36's other mode has no place for our checksums
        "VLLM_MAX_STOP_STRINGS": str(MAX_STOPS),
        "VLLM_MAX_STOP_TOKEN_IDS": str(MAX_STOP_LENGTH),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_ENGINE_READY_TIMEOUT_S": str(int(plan.config.timeouts.start) + 1),
    }
    if plan.device == "cpu":
        variables |= {
            "OMP_NUM_THREADS": str(threads_each(plan.ranks)),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or every replica pins the same cores
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # lets the engine core be the only worker
        }
    return variables


def configure(plan: Plan, pool: PoolPlan, replica: str, *, node_ip: str, ray_address: str) -> None:
    """Call before vLLM is imported. Its processes inherit what is set here.

    Only a replica that spans nodes uses the two addresses.
    """
    profile = PROFILES[pool.profile]
    os.environ.update(required_variables(plan))
    os.environ[plugin.MODULES] = " ".join(profile.plugins(pool.model.shape))
    address = node_ip if pool.spans_nodes else LOOPBACK
    os.environ["VLLM_HOST_IP"] = address
    if address == LOOPBACK:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if pool.spans_nodes:  # or vLLM's engine core might start a cluster of its own
        os.environ["RAY_ADDRESS"] = ray_address
    if plan.device == "cuda":
        os.environ.update(profile.cuda_environment)
        # vLLM turns FlashInfer off unless ninja is on the PATH, as in an activated environment.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        # vLLM writes its compile cache's index without a lock.
        root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
        os.environ["VLLM_CACHE_ROOT"] = str(root / "fleet" / replica)
    elif pool.engine["enforce_eager"]:  # the CPU sampler would still compile, for half a minute
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
