"""The replica's Ray actor: a thin shell that prepares a process for an Engine."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import ray

from fleet.engine import environment
from fleet.engine.canary import Probe
from fleet.engine.protocol import EngineInfo, Findings, Image, Request
from fleet.fetch import fetch
from fleet.plan import Plan, PoolPlan
from fleet.rollout import Rollout
from fleet.runs.logs import send_output_to

DEFAULT_CAPACITY = 256


class ReplicaActor:
    def __init__(self, name: str, plan: Plan, pool: PoolPlan, log: Path) -> None:
        self._name, self._plan, self._pool, self._log = name, plan, pool, log

    async def start(self, lora_rank: int, prove: bool) -> EngineInfo:
        send_output_to(self._log)
        environment.configure(self._plan, self._pool, self._name)
        from fleet.engine.engine import Engine  # vLLM reads its environment on import
        from fleet.engine.proof import prove_reload

        self._engine = await Engine.start(fetch(self._plan.model), self._pool, lora_rank)
        settings = self._plan.config.pools[self._pool.name]
        findings = await self._engine.watch(waive_deferral=settings.waive_deferral)
        if prove and not findings.violations:
            findings = await prove_reload(self._engine, settings) or findings
        return EngineInfo(
            pid=os.getpid(),
            nodes=_nodes(),
            address=ray.util.get_node_ip_address(),
            max_model_len=self._engine.max_model_len,
            capacity=self._pool.engine.get("max_num_seqs") or DEFAULT_CAPACITY,
            findings=findings,
            adaptable=await self._engine.adaptable(),
        )

    async def generate(self, request: Request) -> Rollout:
        return await self._engine.generate(request)

    async def score(self, token_ids: list[int]) -> list[float]:
        return await self._engine.score(token_ids)

    async def interrupt(self, oldest: int) -> None:
        await self._engine.interrupt(oldest)

    async def reload(self, version: int, image: Image | None) -> Findings:
        return await self._engine.reload(version, image)

    async def probe(self) -> Probe:
        return await self._engine.probe()

    async def ping(self) -> None:
        await self._engine.ping()

    async def collective_rpc(self, method: Any, *args: Any) -> list[Any]:
        """vLLM's own way into each worker, for tests and debugging."""
        return await self._engine.collective_rpc(method, *args)

    async def bypass(self, function: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """Run function(llm, *args) on the bare AsyncLLM, for the baselines of `fleet bench`."""
        return await function(self._engine.llm, *args)

    async def stop(self) -> None:
        self._engine.stop()


def _nodes() -> tuple[str, ...]:
    """As they are now: Ray moves a placement group off a node that is lost."""
    group = ray.util.placement_group_table(ray.util.get_current_placement_group())
    nodes = [ray.get_runtime_context().get_node_id(), *group["bundles_to_node_id"].values()]
    return tuple(dict.fromkeys(nodes))
