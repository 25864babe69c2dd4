"""The coordinator's Ray actor, and its remote views of the replicas and the weight stores."""

import asyncio
import logging
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError

from fleet.config import dump_config
from fleet.control.coordinator import Coordinator
from fleet.control.placement import Reservation, on_node
from fleet.control.roster import Member, Store
from fleet.engine.actor import ReplicaActor
from fleet.engine.protocol import Replica
from fleet.errors import FleetError
from fleet.plan import Plan, PoolPlan, installed
from fleet.runs.logs import send_output_to
from fleet.runs.writer import RunWriter
from fleet.status import ReplicaStatus
from fleet.weights.store import WeightStore

STOP_SECONDS = 20
DEFAULT_CAPACITY = 256
UNLIMITED_CALLS = 1 << 20  # the router decides how many calls are in flight

logger = logging.getLogger(__name__)


class Remote:
    """An actor's methods as coroutines, which raise the actor's own exceptions."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def __getattr__(self, method: str) -> Any:
        async def call(*args: Any) -> Any:
            try:
                return await getattr(self._actor, method).remote(*args)
            except RayTaskError as error:
                if not isinstance(error.cause, FleetError):
                    logger.error("%s", error)  # with the actor's traceback
                raise error.cause from error

        return call


class RemoteReplica(Remote):
    _started = False

    async def start(self) -> Any:
        info = await self.__getattr__("start")()
        self._started = True
        return info

    async def stop(self) -> None:
        try:
            if self._started:  # an engine that is starting answers nothing
                await asyncio.wait_for(self._actor.stop.remote(), STOP_SECONDS)
        except (TimeoutError, RayError) as error:
            logger.warning("killing a replica that did not stop: %r", error)
        finally:
            ray.kill(self._actor)


class CoordinatorActor:
    async def launch(
        self, plan: Plan, folder: Path, reservations: Mapping[str, Reservation]
    ) -> None:
        self._plan = plan
        self._run = RunWriter(folder, dump_config(plan.config), list(reservations))
        send_output_to(self._run.log_of("coordinator"))
        self._run.event("run_opened", fleet=installed.fleet_version(), revision=plan.model.revision)
        nodes = {reservation.node for reservation in reservations.values()}
        stores = {node: self._launch_store(node) for node in nodes}
        members = [
            Member(
                ReplicaStatus(name=name, pool=pool.name, profile=pool.profile),
                self._launch_replica(name, pool, reservations[name]),
                stores[reservations[name].node],
                capacity=pool.engine.get("max_num_seqs") or DEFAULT_CAPACITY,
            )
            for pool in self._plan.pools
            for name in pool.replicas
        ]
        self._coordinator = Coordinator(self._plan.config, members, self._run)

    async def call(self, method: str, *args: Any) -> Any:
        """Any method of the Coordinator, by its dotted name."""
        result = attrgetter(method)(self._coordinator)(*args)
        return await result if asyncio.iscoroutine(result) else result

    async def broadcast(self, ticket: int, boxed: list[Any]) -> None:
        """Ray resolves a bare reference, but not one in a list: the bytes go only to the stores."""
        await self._coordinator.publisher.write(ticket, boxed[0])

    async def ping(self) -> None:
        pass

    def _launch_store(self, node: str) -> Store:
        actor = ray.remote(WeightStore).options(num_cpus=0, **on_node(node))
        return cast(Store, Remote(actor.remote(self._plan.config.weights.store_dir)))

    def _launch_replica(self, name: str, pool: PoolPlan, reservation: Reservation) -> Replica:
        actor = ray.remote(ReplicaActor).options(
            name=actor_name(self._run.folder, name),
            max_concurrency=UNLIMITED_CALLS,
            **reservation.options(),
        )
        log = self._run.log_of(name)
        return cast(Replica, RemoteReplica(actor.remote(name, self._plan, pool, log)))


def actor_name(folder: Path, replica: str) -> str:
    return f"{folder}:{replica}"
