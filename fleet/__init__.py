"""A fleet of vLLM replicas on Ray that serves RL rollouts from exactly the weights they name.

Only the names in `__all__` are public. They load on first use, so that `--help` starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fleet.cli import main
    from fleet.client import Fleet, PendingBatch
    from fleet.errors import ConfigError, FleetError, PublishRejected
    from fleet.integrations.trl import attach_trl
    from fleet.types import (
        Batch,
        DeferralStatus,
        ErrorKind,
        KernelStatus,
        Load,
        PublishReport,
        ReplicaState,
        ReplicaStatus,
        Reward,
        Rollout,
        Sampling,
        Scores,
        Status,
    )

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "ConfigError",
    "DeferralStatus",
    "ErrorKind",
    "Fleet",
    "FleetError",
    "KernelStatus",
    "Load",
    "PendingBatch",
    "PublishRejected",
    "PublishReport",
    "ReplicaState",
    "ReplicaStatus",
    "Reward",
    "Rollout",
    "Sampling",
    "Scores",
    "Status",
    "attach_trl",
    "main",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in ("errors", "types", "cli", "client", "integrations.trl"):  # lightest first
            if hasattr(module := import_module(f"fleet.{home}"), name):
                return getattr(module, name)
    raise AttributeError(f"module 'fleet' has no attribute {name!r}")
