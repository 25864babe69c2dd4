"""Every use of a name that Ray keeps private. tests/cluster/test_ray_private.py checks each."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]


def disable_auto_init() -> None:
    """Stop Ray from starting a cluster when it is called without one."""
    auto_init_hook.enable_auto_connect = False


def forget_token() -> None:
    """Ray reads RAY_AUTH_TOKEN only once in a process, and each private cluster has its own."""
    AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER on import, so setting it now is too late."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def join_from(node: str, cluster: str, runtime_env: Any) -> None:
    """Join a cluster as a driver on the node that has this IP address."""
    ray.init(cluster, runtime_env=runtime_env, _node_ip_address=node)
