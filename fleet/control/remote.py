"""Replicas and weight stores as Ray actors, behind the control plane's protocols."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import remove_placement_group

from fleet.control import placement
from fleet.control.protocol import Store
from fleet.control.sender import BUCKETS_IN_FLIGHT
from fleet.engine.actor import ReplicaActor
from fleet.engine.protocol import Replica, Request
from fleet.errors import FleetError, describe
from fleet.plan import Plan
from fleet.runs import records
from fleet.weights.store import WeightStore

STOP_SECONDS = 20
UNLIMITED_CALLS = 1 << 20  # the router decides how many calls are in flight

logger = logging.getLogger(__name__)


class Remote:
    """An actor's methods as coroutines, which raise the actor's own exceptions."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def __getattr__(self, method: str) -> Any:
        async def call(*args: Any) -> Any:
            return await _result(getattr(self.actor, method).remote(*args))

        return call

    def kill(self) -> None:
        ray.kill(self.actor)


class RemoteReplica(Remote):
    async def generate(self, request: Request) -> Any:
        reference = self.actor.generate.remote(request)
        try:
            return await _result(reference)
        except asyncio.CancelledError:
            ray.cancel(reference)  # or the engine would go on with it
            raise


class RemoteStore(Remote):
    async def copy(self, peer: Remote, ticket: int, offset: int, length: int) -> None:
        """By reference, so that the bytes go from store to store."""
        try:
            await self.write(ticket, peer.actor.read.remote(ticket, offset, length))
        except Exception as error:  # it may be the peer's, and this store's next call will tell
            raise FleetError(f"cannot copy from another node: {describe(error)}") from error


class RayHardware:
    def __init__(
        self, plan: Plan, reservations: Mapping[str, placement.Reservation], patience: float
    ) -> None:
        self._plan, self._patience = plan, patience
        self._pools = {pool.name: pool for pool in plan.pools}
        self._folder = Path(str(plan.config.run_dir))
        self._reservations = dict(reservations)
        self._engines: dict[str, Remote] = {}

    def nodes(self) -> set[str]:
        return {node for reservation in self._reservations.values() for node in reservation.nodes}

    async def reserve(self, pool: str, replicas: Sequence[str]) -> None:
        needs = dict.fromkeys(replicas, self._pools[pool])
        self._reservations |= await asyncio.to_thread(
            placement.place_replicas, self._plan, needs, self._patience, self.nodes()
        )

    def launch(self, pool: str, replica: str, restarts: int) -> Replica:
        if previous := self._engines.get(replica):
            previous.kill()
        options = self._reservations[replica].options()
        if self._pools[pool].spans_nodes:  # its GPU is for the worker that vLLM puts beside it
            options["num_gpus"] = 0
        actor = ray.remote(ReplicaActor).options(
            name=actor_name(self._folder, replica, restarts),
            max_concurrency=UNLIMITED_CALLS,
            **options,
        )
        log = records.log_path(self._folder, replica)
        handle = actor.remote(replica, self._plan, self._pools[pool], log)
        self._engines[replica] = RemoteReplica(handle)
        return cast(Replica, self._engines[replica])

    async def release(self, replica: str, *, gently: bool) -> None:
        if engine := self._engines.pop(replica, None):
            try:
                if gently:
                    await asyncio.wait_for(engine.actor.stop.remote(), STOP_SECONDS)
            except (TimeoutError, RayError) as error:
                logger.warning("killing a replica that did not stop: %r", error)
            finally:
                engine.kill()
        if reservation := self._reservations.pop(replica, None):
            remove_placement_group(reservation.group)

    def open_store(self, node: str) -> Store:
        options = {"num_cpus": 0, "max_concurrency": BUCKETS_IN_FLIGHT, **placement.on_node(node)}
        actor = ray.remote(WeightStore).options(**options)
        return cast(Store, RemoteStore(actor.remote(self._plan.config.weights.store_dir)))


async def _result(reference: Any) -> Any:
    try:
        return await reference
    except RayTaskError as error:
        if not isinstance(error.cause, FleetError):
            logger.error("%s", error)  # with the actor's traceback
        raise error.cause from error


def actor_name(folder: Path, replica: str, restarts: int) -> str:
    return f"{folder}:{replica}:{restarts}"
