"""Puts the control plane together, and decides which replicas exist. It knows nothing of Ray."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Coroutine, Mapping, Sequence
from typing import Any

from fleet.config import Config
from fleet.config.schema import MAX_REPLICAS
from fleet.control.guards import Guards
from fleet.control.healer import Healer
from fleet.control.health import GONE, Event
from fleet.control.keeper import Keeper
from fleet.control.member import Member
from fleet.control.protocol import Hardware
from fleet.control.publisher import Publisher
from fleet.control.release import Release
from fleet.control.requests import Requests, known_pool
from fleet.control.roster import Roster
from fleet.control.router import Router
from fleet.control.trial import Court
from fleet.errors import FleetError, describe
from fleet.runs.writer import RunWriter
from fleet.sync.staging import Stores
from fleet.types import Batch, ReplicaState, Rollout, Sampling, Status

SECONDS_PER_GB = 10
POLL_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, config: Config, hardware: Hardware, run: RunWriter, nbytes: int) -> None:
        self._config, self._hardware, self._run = config, hardware, run
        deadline = config.timeouts.reload + SECONDS_PER_GB * nbytes / 1e9
        self._roster = roster = Roster(config.recovery, run.event)
        guards, router = Guards(config, roster, run.event), Router(roster, run.busy)
        court = Court(config, roster, guards, run.event, deadline)
        self._stores = Stores(hardware, run.event, deadline)
        self._keeper = Keeper(roster, guards, hardware, run, config)
        self._healer = Healer(court, self._stores, None if run.last_version else Release(0))
        self._requests = Requests(court, router, run)
        self.publisher = Publisher(court, router, self._stores, self._healer, run)
        self._scaling = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = False

    async def start(self) -> None:
        """Start every replica at once. The first failure ends the wait."""
        await self._stores.check(self._hardware.nodes())
        for name, pool in self._config.pools.items():
            self._add(name, self._new_names(name, pool.replicas))
        roster = self._roster
        try:
            await roster.until(lambda: roster.reasons() or not self._any(ReplicaState.STARTING))
            if not roster.reasons():
                await self._healer.heal()
        finally:
            self._require_started(roster.members)
        self._run.restart_clock()
        self.spawn(self._healer.run())
        self._started = True

    async def until_started(self) -> None:
        """A start has deadlines, and one that fails closes the fleet."""
        while not self._started:
            self._roster.check()
            await asyncio.sleep(POLL_SECONDS)

    async def generate(
        self, prompts: Sequence[list[int] | Rollout], sampling: Sampling, pool: str | None, tag: str
    ) -> Batch:
        self._require_service()
        async with self._requests.samples(prompts, sampling, pool, tag) as samples:
            return Batch(rollouts=await asyncio.gather(*samples))

    async def stream(
        self, prompts: Sequence[list[int] | Rollout], sampling: Sampling, pool: str | None, tag: str
    ) -> AsyncGenerator[list[tuple[int, Rollout]]]:
        """What has finished since the last time, with each one's place in the batch."""
        self._require_service()
        finished: asyncio.Queue[asyncio.Task[Rollout]] = asyncio.Queue()
        async with self._requests.samples(prompts, sampling, pool, tag) as samples:
            places = {sample: place for place, sample in enumerate(samples)}
            for sample in samples:
                sample.add_done_callback(finished.put_nowait)
            while places:
                ready = [await finished.get()]
                ready += (finished.get_nowait() for _ in range(finished.qsize()))
                yield [(places.pop(sample), sample.result()) for sample in ready]

    async def score(self, sequences: Sequence[list[int]], pool: str | None) -> list[list[float]]:
        self._require_service()
        return await self._requests.score(sequences, pool)

    async def scale(self, replicas: int, pool: str | None) -> Status:
        """Returns once new replicas serve, or surplus ones have finished their requests."""
        pool = self._pool_to_scale(replicas, pool)
        async with self._scaling:
            self._roster.check()
            staying = self._roster.staying()
            members = [member for member in staying if member.pool == pool]
            minimum = self._config.recovery.min_replicas
            if len(staying) - len(members) + replicas < minimum:
                raise ValueError(f"that would leave fewer than recovery.min_replicas ({minimum})")
            self._run.event("scaling", pool=pool, replicas=replicas)
            if replicas > len(members):
                await self._grow(pool, replicas - len(members))
            else:
                await self._shrink(members, replicas)
        return self.status()

    def log(self, metrics: Mapping[str, float]) -> None:
        self._run.log(metrics)

    def status(self) -> Status:
        replicas = [m.status for m in self._roster if m.state is not ReplicaState.REMOVED]
        halted = self._roster.halted or self._run.stopped
        return Status(
            version=self.publisher.version, step=self._run.step, replicas=replicas, halted=halted
        )

    async def close(self, failure: str | None = None) -> None:
        """`failure` is what ended the job, if anything did."""
        if failure and not self._roster.halted:
            self._run.event("halted", reason=failure)
        self._roster.halt("the fleet is closed")
        for task in self._tasks:
            task.cancel()
        sound = {ReplicaState.SERVING, ReplicaState.STALE}
        stops = [self._hardware.release(m.name, gently=m.state in sound) for m in self._roster]
        stopping = asyncio.gather(*stops)
        try:
            self._run.close(self.publisher.version)  # first: `ray job stop` allows 3 s
        finally:
            await stopping
            await asyncio.gather(*self._tasks, return_exceptions=True)  # `spawn` reports theirs

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run until the fleet closes. A failure halts the fleet, since callers may wait on it."""

        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self._roster.halted:
                logger.error("the coordinator failed", exc_info=error)
                self._roster.halt(f"the coordinator failed: {describe(error)}")
                self._run.event("halted", reason=self._roster.halted)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finished)

    async def _grow(self, pool: str, count: int) -> None:
        await self._hardware.reserve(pool, names := self._new_names(pool, count))
        added = self._add(pool, names)

        def settled(member: Member) -> bool:
            if self._healer.release is None and member.state is ReplicaState.STALE:
                return True
            return member.state is ReplicaState.SERVING or not member.health.may_serve

        await self._roster.until(lambda: all(map(settled, added)))
        self._require_started([member for member in added if not member.health.may_serve])

    async def _shrink(self, members: list[Member], replicas: int) -> None:
        in_service = ReplicaState.SERVING, ReplicaState.RELOADING
        surplus = sorted(
            members, key=lambda m: (m.state not in in_service, m.state is ReplicaState.STARTING)
        )[replicas:]
        for member in surplus:
            self._roster.report(member, Event.DISMISSED, "the pool was scaled down")
        await self._roster.until(lambda: all(member.state in GONE for member in surplus))
        self._run.replicas -= {member.name for member in surplus}

    def _add(self, pool: str, names: list[str]) -> list[Member]:
        added = [Member(name, pool, self._config.pools[pool].profile) for name in names]
        self._roster.members += added
        self._run.replicas |= set(names)
        for member in added:
            self.spawn(self._keeper.keep(member))
        return added

    def _new_names(self, pool: str, count: int) -> list[str]:
        """Never one that this fleet has used, so that its counts and its log are its own."""
        used = sum(member.pool == pool for member in self._roster)
        return [f"{pool}-{index}" for index in range(used, used + count)]

    def _pool_to_scale(self, replicas: int, pool: str | None) -> str:
        known = self._config.pools
        if type(replicas) is not int or not 0 <= replicas <= MAX_REPLICAS:
            raise ValueError(f"replicas must be from 0 to {MAX_REPLICAS:,}, not {replicas!r}")
        if pool is None and len(known) > 1:
            raise ValueError(f"name the pool to scale: one of {list(known)}")
        return next(iter(known)) if pool is None else known_pool(pool, known)

    def _any(self, state: ReplicaState) -> bool:
        return any(member.state is state for member in self._roster)

    def _require_started(self, members: list[Member]) -> None:
        if member := next((member for member in members if member.reason), None):
            log = self._run.log_of(member.name)
            raise FleetError(f"{member.name}: {member.reason}. Its log is {log}")

    def _require_service(self) -> None:
        self.publisher.check()
        if self._healer.release is None:
            raise FleetError("a resumed run has no weights yet: publish your checkpoint first")
