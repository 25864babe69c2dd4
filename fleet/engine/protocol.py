"""What the control plane and a replica say to each other. It imports neither vLLM nor torch."""

from dataclasses import dataclass
from typing import Protocol

from fleet.rollout import Rollout, Sampling
from fleet.weights.manifest import Manifest


@dataclass(frozen=True)
class Request:
    """One sample."""

    prompt_ids: list[int]
    sampling: Sampling
    seed: int
    timeout: float


@dataclass(frozen=True)
class EngineInfo:
    pid: int
    address: str
    max_model_len: int


class Replica(Protocol):
    """An exception from any method means that the replica can no longer be trusted."""

    async def start(self) -> EngineInfo:
        """Return once version 0 is loaded."""

    async def generate(self, request: Request) -> Rollout: ...

    async def score(self, token_ids: list[int]) -> list[float]: ...

    async def reload(self, version: int, image: str, manifest: Manifest) -> None:
        """Load an image from the node's weight store. Only called with no request in flight."""

    async def stop(self) -> None: ...
