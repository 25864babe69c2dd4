"""The control plane's Hardware on Ray: it starts and stops the actors of replicas and stores."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import ray
from ray.actor import ActorProxy
from ray.exceptions import RayError
from ray.util.placement_group import remove_placement_group

from fleet.cluster import actors, placement
from fleet.cluster.actors import UNLIMITED_CALLS, RemoteEngine, ReplicaActor
from fleet.cluster.nodes import on_node
from fleet.cluster.stores import RemoteStore, start_store
from fleet.cluster.waiting import kill
from fleet.plan import Plan
from fleet.runs import records

STOP_SECONDS = 20


logger = logging.getLogger(__name__)


class RayHardware:
    def __init__(
        self, plan: Plan, reservations: Mapping[str, placement.Reservation], patience: float
    ) -> None:
        self._plan, self._patience = plan, patience
        self._pools = {pool.name: pool for pool in plan.pools}
        self._folder = Path(str(plan.config.run_dir))
        self._reservations = dict(reservations)
        self._lent = [one for one in reservations.values() if one.gpus]
        """A colocated trainer may be on their GPUs, so they outlast their replicas."""
        self._vacant = defaultdict[str, list[placement.Reservation]](list)
        self._actors: dict[str, ActorProxy[ReplicaActor]] = {}
        self._shared = actors.Shared(), actors.Shared()

    def nodes(self) -> set[str]:
        return {node for reservation in self._reservations.values() for node in reservation.nodes}

    def gpus(self) -> list[placement.GpuId]:
        return placement.gpus_of(self._lent)

    async def reserve(self, pool: str, replicas: Sequence[str]) -> None:
        reusing = replicas[: len(self._vacant[pool])]
        if needs := dict.fromkeys(replicas[len(reusing) :], self._pools[pool]):
            self._reservations |= await asyncio.to_thread(
                placement.place_replicas, self._plan, needs, self._patience, self.nodes()
            )
        self._reservations |= {name: self._vacant[pool].pop() for name in reusing}

    def launch(self, pool: str, replica: str, restarts: int) -> RemoteEngine:
        if previous := self._actors.get(replica):
            kill(previous)
        options = self._reservations[replica].options() | actors.UNRECORDED
        if self._pools[pool].spans_nodes:  # its GPU is for the worker that vLLM puts beside it
            options["num_gpus"] = 0
        options["name"] = actor_name(self._folder, replica, restarts)
        actor = ray.remote(ReplicaActor).options(max_concurrency=UNLIMITED_CALLS, **options)
        log = records.log_path(self._folder, replica)
        self._actors[replica] = actor.remote(replica, self._plan, self._pools[pool], log)
        return RemoteEngine(self._actors[replica], *self._shared)

    async def release(self, replica: str, *, gently: bool) -> None:
        if actor := self._actors.pop(replica, None):
            try:
                if gently:
                    await asyncio.wait_for(actor.stop.remote(), STOP_SECONDS)
            except (TimeoutError, RayError) as error:
                logger.warning("killing a replica that did not stop: %r", error)
            finally:
                kill(actor)
        if reservation := self._reservations.pop(replica, None):
            if reservation in self._lent:
                self._vacant[replica.rpartition("-")[0]].append(reservation)
            else:
                remove_placement_group(reservation.group)

    def open_store(self, node: str) -> RemoteStore:
        folder = self._plan.config.weights.store_dir
        return RemoteStore(start_store(folder, **on_node(node)))


def actor_name(folder: Path, replica: str, restarts: int) -> str:
    return f"{folder}:{replica}:{restarts}"
