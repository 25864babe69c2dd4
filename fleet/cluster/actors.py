"""The coordinator's Ray actor."""

import asyncio
import logging
import os
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import remove_placement_group

from fleet.cluster import placement
from fleet.cluster.placement import Reservation
from fleet.config import dump_config
from fleet.control.coordinator import Coordinator
from fleet.control.desk import attend
from fleet.control.garbage import collect_less_often
from fleet.control.protocol import Store
from fleet.engine import environment
from fleet.engine.canary import Probe
from fleet.engine.protocol import EngineInfo, Findings, Image, Replica, Request
from fleet.errors import FleetError, describe
from fleet.models.model import fetch
from fleet.plan import Plan, PoolPlan, installed, memory
from fleet.runs import records
from fleet.runs.logs import send_output_to
from fleet.runs.writer import RunWriter
from fleet.sync.sender import BUCKETS_IN_FLIGHT
from fleet.sync.store import WeightStore
from fleet.types import Rollout


class CoordinatorActor:
    async def launch(
        self,
        plan: Plan,
        folder: Path,
        reservations: Mapping[str, Reservation],
        patience: float,
        identity: Mapping[str, Any],
    ) -> None:
        self._plan = plan
        collect_less_often()
        run = RunWriter(folder, dump_config(plan.config), resume=plan.config.resume)
        send_output_to(run.log_of("coordinator"))
        run.event(
            "run_opened",
            fleet=installed.fleet_version(),
            revision=plan.model.revision,
            config=run.config_file,
            **identity,
        )
        hardware = RayHardware(plan, reservations, patience)
        self._coordinator = Coordinator(
            plan.config, hardware, run, memory.weights(plan.model.shape)
        )
        self._coordinator.spawn(attend(self._coordinator, folder))

    async def attach(self) -> Plan:
        """For a client of another job."""
        await self._coordinator.until_started()
        return self._plan

    async def call(self, method: str, *args: Any) -> Any:
        """Any method of the Coordinator, by its dotted name."""
        result = attrgetter(method)(self._coordinator)(*args)
        return await result if asyncio.iscoroutine(result) else result

    async def stream(self, *args: Any) -> AsyncIterator[list[tuple[int, Rollout]]]:
        async with aclosing(self._coordinator.stream(*args)) as stream:
            async for finished in stream:
                yield finished

    async def ping(self) -> None:
        pass


PING_EVERY_SECONDS = 10
PING_SECONDS = 120


def result_of(reference: Any, who: str, timeout: float) -> Any:
    with _unwrapping(who, timeout):
        return ray.get(reference, timeout=timeout)


@contextmanager
def _unwrapping(who: str, timeout: float) -> Iterator[None]:
    """Raises the actor's own exception, without Ray's wrapping."""
    try:
        yield
    except RayTaskError as error:
        raise error.cause from error
    except TimeoutError:
        raise FleetError(f"{who} did not answer within {timeout:g} s") from None
    except RayError as error:
        raise FleetError(f"{who} was lost: {describe(error)}") from error


def while_responsive(
    reference: Any, coordinator: Any, tick: Callable[[], None] | None = None
) -> Any:
    """The coordinator's own waits have deadlines, so its caller only checks its pulse."""
    while not ray.wait([reference], timeout=1 if tick else PING_EVERY_SECONDS)[0]:
        result_of(coordinator.ping.remote(), "the coordinator", PING_SECONDS)
        if tick:
            tick()
    return result_of(reference, "the coordinator", PING_SECONDS)


async def stream_while_responsive(stream: Any, coordinator: Any) -> AsyncGenerator[Any]:
    """The items of a generator that runs in the coordinator. Leaving early cancels it."""

    async def next_item() -> Any:
        reference = await anext(stream, None)
        return reference and await reference

    try:
        while True:
            coming = asyncio.create_task(next_item())
            with _unwrapping("the coordinator", PING_SECONDS):
                while not (await asyncio.wait([coming], timeout=PING_EVERY_SECONDS))[0]:
                    await asyncio.wait_for(coordinator.ping.remote(), PING_SECONDS)
                if (item := coming.result()) is None:
                    return
            yield item
    finally:
        coming.cancel()
        ray.cancel(stream, recursive=False)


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
