"""The Ray actors of the coordinator and the replicas, and a replica's handle.

Each actor is a thin shell around a plain class. `ray.method` lets mypy check every remote call.
"""

import asyncio
import gc
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from ray import ObjectRef
from ray.actor import ActorProxy

from fleet.cluster.batching import Callee, Caller, Outcomes
from fleet.cluster.waiting import PING_SECONDS, awaited, unwrapped
from fleet.config import dump_config
from fleet.control.calls import Call, Finished, share_of_a_chunk
from fleet.control.coordinator import Coordinator
from fleet.control.verify import ScoreReply, ScoreRequest
from fleet.engine import environment
from fleet.engine.canary import Probe
from fleet.engine.protocol import EngineInfo, Findings, Image, Progress, Report, Request
from fleet.errors import FleetError
from fleet.heap import trim_heap
from fleet.packed import Packed
from fleet.plan import Plan, PoolPlan, installed, memory
from fleet.runs import live
from fleet.runs.logs import send_output_to
from fleet.runs.writer import RunWriter
from fleet.sync.checksum import Sums
from fleet.sync.layout import Layout, Share
from fleet.sync.manifest import Manifest
from fleet.sync.staging import Origin, Sent, Staging
from fleet.sync.transports import BucketRef
from fleet.types import Load, PublishReport, Status

if TYPE_CHECKING:
    from fleet.cluster.hardware import RayHardware
    from fleet.cluster.placement import GpuId

UNLIMITED_CALLS = 1 << 20  # the router decides how many calls are in flight
# Ray keeps a record of each call for its dashboard, which would grow for the first 100,000.
UNRECORDED: dict[str, Any] = {"enable_task_events": False}
DEFAULT_CAPACITY = 256
TRIMMED_EVERY = 10  # steps. The heap of each of many threads would keep the most that it ever held

T = TypeVar("T")


class CoordinatorActor:
    @ray.method
    async def open(
        self, plan: Plan, folder: Path, hardware: "RayHardware", identity: Mapping[str, object]
    ) -> None:
        collect_garbage_less_often()
        self._plan, self._hardware = plan, hardware
        self._layout: list[ObjectRef[Layout]] = []
        self._laying_out = asyncio.Lock()
        self._channels = defaultdict[str, Callee[Call, Finished]](
            lambda: Callee(self._relay, share_of_a_chunk)
        )
        saved = plan.trainer.state_bytes * plan.trainer.workers if plan.trainer else 0
        run = RunWriter(folder, dump_config(plan.config), resume=plan.config.resume, spare=saved)
        self._run = run
        send_output_to(run.log_of("coordinator"))
        versions = {"fleet": installed.fleet_version(), **plan.revisions}
        run.event("run_opened", **versions, config=run.config_file, **identity)
        nbytes = max(memory.weights(pool.model.shape) for pool in plan.pools)
        coordinator = Coordinator(plan.config, hardware, run, nbytes)
        self._coordinator = coordinator

        def scale(request: live.ScaleRequest) -> None:
            coordinator.spawn(live.answer(folder, request, coordinator.scale))

        coordinator.spawn(live.serve(folder, coordinator.status, scale))

    @ray.method
    async def start(self) -> None:
        await self._coordinator.start()
        await self._recorded(None)

    @ray.method
    async def attach(self) -> Plan:
        """For a client of another job."""
        await self._coordinator.until_started()
        return self._plan

    @ray.method
    async def open_stream(self, pool: str | None) -> tuple[int, int]:
        return await self._coordinator.calls.open(pool)

    @ray.method
    async def generate(self, call: Call) -> AsyncIterator[Finished]:
        async with aclosing(self._coordinator.calls.generate(call)) as stream:
            async for finished in stream:
                yield finished
        await self._recorded(None)

    @ray.method
    async def submit(self, channel: str, calls: dict[int, Call | None]) -> None:
        self._channels[channel].submit(calls)

    @ray.method
    async def collect(self, channel: str) -> Outcomes[Finished]:
        return await self._channels[channel].collect()

    @ray.method
    async def close_channel(self, channel: str) -> None:
        if callee := self._channels.pop(channel, None):
            callee.close()

    async def _relay(self, call: Call, report: Callable[[Finished], None]) -> Finished:
        async with aclosing(self._coordinator.calls.generate(call)) as stream:
            async for finished in stream:
                report(finished)
        return await self._recorded(Finished())

    @ray.method
    async def score(self, sequences: list[Packed], pool: str | None) -> tuple[int, list[bytes]]:
        return await self._recorded(await self._coordinator.calls.score(sequences, pool))

    @ray.method
    async def lay_out(self, manifest: "list[ObjectRef[Manifest]]") -> "list[ObjectRef[Layout]]":
        """Both are large, and every rank of a trainer asks. In a list, Ray leaves them unread."""
        async with self._laying_out:
            if not self._layout:
                given = await asyncio.wait_for(manifest[0], PING_SECONDS)
                self._layout = [ray.put(await self._coordinator.publisher.lay_out(given))]
        return self._layout

    @ray.method
    async def begin_publish(
        self, adapter: Manifest, has_reference: bool, origins: list[Origin]
    ) -> Staging:
        return await self._coordinator.publisher.begin(adapter, has_reference, origins)

    @ray.method
    async def write_bucket(self, publish_id: int, refs: Mapping[str, BucketRef]) -> int:
        return await self._coordinator.publisher.write(publish_id, refs)

    @ray.method
    async def commit(self, publish_id: int, sums: Sums, sent: list[Sent]) -> PublishReport:
        report = await self._coordinator.publisher.commit(publish_id, sums, sent)
        if not report.version % TRIMMED_EVERY:
            self._coordinator.spawn(asyncio.to_thread(trim_heap))
        return report

    @ray.method
    async def reject(self, publish_id: int | None, reason: str) -> None:
        await self._coordinator.publisher.reject(publish_id, reason)
        await self._recorded(None)

    @ray.method
    async def next_to_score(self, publish_id: int) -> ScoreRequest | None:
        return await self._coordinator.publisher.next_to_score(publish_id)

    @ray.method
    async def scored(self, publish_id: int, reply: ScoreReply) -> None:
        self._coordinator.publisher.scored(publish_id, reply)

    @ray.method
    async def gpus_to_lend(self) -> "list[GpuId]":
        return self._hardware.gpus()

    @ray.method
    async def begin_turn(self, trainer: str) -> bool:
        self._coordinator.turns.renew(trainer)
        return await self._recorded(await self._coordinator.turns.begin(trainer))

    @ray.method
    async def renew_turn(self, trainer: str) -> None:
        self._coordinator.turns.renew(trainer)

    @ray.method
    async def end_turn(self, trainer: str) -> None:
        self._coordinator.turns.end(trainer)

    @ray.method
    async def scale(self, replicas: int, pool: str | None) -> Status:
        return await self._recorded(await self._coordinator.scale(replicas, pool))

    @ray.method
    async def log(self, metrics: Mapping[str, float]) -> None:
        self._run.log(metrics)

    @ray.method
    async def log_rewards(self, lines: Mapping[int, bytes]) -> None:
        self._run.log_rewards(lines)
        await self._recorded(None)

    @ray.method
    async def status(self) -> Status:
        return await self._recorded(self._coordinator.status())

    @ray.method
    async def close(self, failure: str | None, interrupted: bool) -> None:
        await self._coordinator.close(failure, interrupted=interrupted)

    @ray.method
    async def ping(self) -> None:
        pass

    async def _recorded(self, answer: T) -> T:
        """So that a caller finds the events behind an answer in the run directory."""
        with suppress(FleetError):  # the answer stands, and the next call for work will raise
            if not self._run.is_flushed:
                await asyncio.to_thread(self._run.flush)
        return answer


def collect_garbage_less_often() -> None:
    """Requests are many objects that live for long. Scan them seldom, and never many at once."""
    gc.freeze()
    gc.set_threshold(2000, 500, 100)


class ReplicaActor:
    def __init__(self, name: str, plan: Plan, pool: PoolPlan, log: Path) -> None:
        self._name, self._plan, self._pool, self._log = name, plan, pool, log
        self._requests = Callee(self._generate)

    def _generate(self, request: Request, report: Report) -> Awaitable[Packed]:
        engine = self._engine
        return engine.stream(request, report) if request.in_pieces else engine.generate(request)

    @ray.method
    async def start(self, lora_rank: int) -> EngineInfo:
        send_output_to(self._log)
        plan, pool = self._plan, self._pool
        address, cluster = ray.util.get_node_ip_address(), ray.get_runtime_context().gcs_address
        environment.configure(plan, pool, self._name, node_ip=address, ray_address=cluster)
        from fleet.engine.engine import Engine  # vLLM reads its environment on import

        self._engine = engine = await Engine.create(pool, lora_rank)
        # Where guards only record, it would go on to serve what a failed proof had spoiled.
        node, prove = ray.get_runtime_context().get_node_id(), plan.config.guards == "enforce"
        settings = plan.config.pools[pool.name]
        # vLLM's sleep fails if a neighbour on the GPU takes memory meanwhile, as it may in a start.
        sleeps = plan.config.colocate and pool.resources.get("GPU", 1) >= 1
        findings = await engine.check_start(settings, node, prove, sleeps=sleeps)
        limits = engine.max_model_len, pool.engine.get("max_num_seqs") or DEFAULT_CAPACITY
        modules = await engine.adaptable(), engine.whole
        return EngineInfo(os.getpid(), engine.loader.ranks, address, *limits, findings, *modules)

    @ray.method
    async def shares(self) -> dict[int, Share]:
        return await self._engine.shares()

    @ray.method
    async def submit(self, requests: dict[int, Request | None]) -> None:
        self._requests.submit(requests)

    @ray.method
    async def collect(self) -> Outcomes[Packed]:
        return await self._requests.collect()

    @ray.method
    async def score(self, sequence: Packed) -> bytes:
        return await self._engine.score(sequence)

    @ray.method
    async def interrupt(self, oldest: int) -> None:
        await self._engine.interrupt(oldest)

    @ray.method
    async def reload(self, version: int, image: Image | None, layout: Any, sums: Any) -> Findings:
        return await self._engine.loader.reload(
            version, image and replace(image, layout=layout, sums=sums)
        )

    @ray.method
    async def sleep(self) -> None:
        await self._engine.loader.sleep()

    @ray.method
    async def progress(self) -> Progress:
        return self._engine.loader.progress

    @ray.method
    async def probe(self) -> Probe:
        return await self._engine.probe()

    @ray.method
    async def ping(self) -> Load:
        return await self._engine.ping()

    @ray.method
    async def stop(self) -> None:
        self._engine.stop()

    async def bypass(self, function: Callable[..., Any], *args: Any) -> Any:
        """Await function(llm, *args) on the bare AsyncLLM, for baselines and to plant faults."""
        return await function(self._engine.llm, *args)


class Shared:
    """Puts a value in the object store once, however many replicas are sent it in a row."""

    def __init__(self) -> None:
        self._last: tuple[object, Any] = None, None

    def __call__(self, value: object) -> Any:
        if value is not None and value is not self._last[0]:
            self._last = value, ray.put(value)
        return None if value is None else self._last[1]


class RemoteEngine:
    """A ReplicaActor as the control plane's EngineHandle."""

    def __init__(self, actor: ActorProxy[ReplicaActor], layouts: Shared, sums: Shared) -> None:
        self.actor, self._layouts, self._sums = actor, layouts, sums
        self.start, self.ping = awaited(actor.start.remote), awaited(actor.ping.remote)
        self.shares, self.progress = awaited(actor.shares.remote), awaited(actor.progress.remote)
        self.score, self.interrupt = awaited(actor.score.remote), awaited(actor.interrupt.remote)
        self.probe, self.sleep = awaited(actor.probe.remote), awaited(actor.sleep.remote)
        calls = awaited(actor.submit.remote), awaited(actor.collect.remote)
        self._requests = Caller[Request, Packed](*calls)

    async def generate(self, request: Request) -> Packed:
        return await self._requests(request)

    async def stream(self, request: Request, report: Report) -> Packed:
        return await self._requests(request, report)

    async def reload(self, version: int, image: Image | None) -> Findings:
        large = (self._layouts(image.layout), self._sums(image.sums)) if image else (None, None)
        rest = image and replace(image, layout=None, sums=image.sums[:0])
        loading: ObjectRef[Findings] = self.actor.reload.remote(version, rest, large[0], large[1])
        return await unwrapped(loading)
