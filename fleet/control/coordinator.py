"""Puts the control plane together, and decides which replicas exist. It knows nothing of Ray."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from fleet.config import Config
from fleet.config.schema import MAX_REPLICAS
from fleet.control.calls import Calls, known_pool
from fleet.control.health import GONE, Event
from fleet.control.publish import Publisher
from fleet.control.reload import Reloader
from fleet.control.replicas import Hardware, Replica, ReplicaSet, Supervisor
from fleet.control.requests import Requests
from fleet.control.router import Router
from fleet.control.turns import Turns
from fleet.control.verify import Guards
from fleet.control.versions import Versions
from fleet.errors import FleetError, describe
from fleet.runs.writer import RunWriter
from fleet.sync.staging import Stores
from fleet.types import ReplicaState, Status

SECONDS_PER_GB = 10
POLL_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Coordinator:
    """`calls` generates and scores, `publisher` takes new weights, and `turns` frees the GPUs."""

    def __init__(self, config: Config, hardware: Hardware, run: RunWriter, nbytes: int) -> None:
        """`nbytes` is the size of the weights, with which the longest deadline grows."""
        self._config, self._hardware, self._run = config, hardware, run
        deadline = config.timeouts.reload + SECONDS_PER_GB * nbytes / 1e9
        self._replicas = replicas = ReplicaSet(config, run, deadline)
        self._versions = versions = Versions(run)
        stall = config.timeouts.stall
        self._stores = stores = Stores(hardware.open_store, replicas.shares, run, deadline, stall)
        guards, router = Guards(replicas), Router(replicas, run.busy)
        self._router = router
        self._supervisor = Supervisor(replicas, hardware, guards.examine)
        self._reloader = reloader = Reloader(replicas, guards, versions, stores)
        self.turns = turns = Turns(replicas, versions)
        self.calls = Calls(replicas, router, versions, turns, Requests(replicas, router, guards))
        self.publisher = Publisher(reloader, router, turns)
        self._scaling = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = False

    async def start(self) -> None:
        """Start every replica at once. The first failure ends the wait."""
        await self._stores.check(self._hardware.nodes())
        for name, pool in self._config.pools.items():
            self._add(name, self._new_names(name, pool.replicas))
        replicas, starting = self._replicas, ReplicaState.STARTING
        try:
            await replicas.until(lambda: replicas.reasons() or not replicas.having(starting))
            if not replicas.reasons():
                await self._reloader.restore()
        finally:
            self._require_started(replicas.all)
        self._run.restart_clock()
        self.spawn(self._reloader.keep_restoring())
        self._started = True

    async def until_started(self) -> None:
        """A start has deadlines, and one that fails closes the fleet."""
        while not self._started:
            self._replicas.check()
            await asyncio.sleep(POLL_SECONDS)

    async def scale(self, count: int, pool: str | None) -> Status:
        """Returns once new replicas serve, or surplus ones have finished their requests."""
        pool = self._pool_to_scale(count, pool)
        async with self._scaling:
            self._replicas.check()
            replicas = [replica for replica in self._replicas.staying() if replica.pool == pool]
            minimum = self._config.recovery.min_replicas
            left = len(self._replicas.of_policy()) - len(replicas) + count
            if pool in self._config.policy_pools and left < minimum:
                raise ValueError(f"that would leave fewer than recovery.min_replicas ({minimum})")
            with self.turns.serving():
                self._run.event("scaling", pool=pool, replicas=count)
                if count > len(replicas):
                    await self._grow(pool, count - len(replicas))
                else:
                    await self._shrink(replicas, count)
        return self.status()

    def status(self) -> Status:
        return Status(
            version=self._versions.current.number,
            step=self._run.step,
            replicas=[r.status for r in self._replicas if r.state is not ReplicaState.REMOVED],
            halted=self._replicas.halted or self._run.stopped,
            calls=self.turns.calls.count,
            queued=self._router.queued(),
        )

    async def close(self, failure: str | None = None, *, interrupted: bool = False) -> None:
        """`failure` is what ended the job, if anything did."""
        if failure and not self._replicas.halted:
            self._run.event("halted", reason=failure)
        self._replicas.halt("the fleet is closed")
        for task in self._tasks:
            task.cancel()
        sound = {ReplicaState.SERVING, ReplicaState.STALE, ReplicaState.ASLEEP}
        stops = [self._hardware.release(r.name, gently=r.state in sound) for r in self._replicas]
        stopping = asyncio.gather(*stops)
        try:
            self._run.close(interrupted=interrupted)  # first: `ray job stop` allows 3 s
        finally:
            await stopping
            await asyncio.gather(*self._tasks, return_exceptions=True)  # `spawn` reports theirs

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run until the fleet closes. A failure halts the fleet, since callers may wait on it."""

        def finished(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()) and not self._replicas.halted:
                logger.error("the coordinator failed", exc_info=error)
                self._replicas.halt(f"the coordinator failed: {describe(error)}")
                self._run.event("halted", reason=self._replicas.halted)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finished)

    async def _grow(self, pool: str, count: int) -> None:
        await self._hardware.reserve(pool, names := self._new_names(pool, count))
        added = self._add(pool, names)

        def settled(replica: Replica) -> bool:
            if replica.state is ReplicaState.STALE and not self._versions.of(replica).is_loadable:
                return True
            return replica.state is ReplicaState.SERVING or not replica.health.may_serve

        await self._replicas.until(lambda: all(map(settled, added)))
        self._require_started([replica for replica in added if not replica.health.may_serve])

    async def _shrink(self, replicas: list[Replica], count: int) -> None:
        in_service = ReplicaState.SERVING, ReplicaState.RELOADING
        surplus = sorted(
            replicas, key=lambda r: (r.state not in in_service, r.state is ReplicaState.STARTING)
        )[count:]
        for replica in surplus:
            self._replicas.report(replica, Event.SCALED_DOWN, "the pool was scaled down")
        await self._replicas.until(lambda: all(replica.state in GONE for replica in surplus))
        self._run.replicas -= {replica.name for replica in surplus}
        self.spawn(self._free_stores())

    async def _free_stores(self) -> None:
        async with self._versions.lock:
            self._reloader.free_stores()

    def _add(self, pool: str, names: list[str]) -> list[Replica]:
        profile, frozen = self._config.pools[pool].profile, pool in self._config.frozen_pools
        added = [Replica(name, pool, profile, frozen) for name in names]
        self._replicas.all += added
        if not frozen:
            self._run.replicas |= set(names)
        for replica in added:
            self.spawn(self._supervisor.supervise(replica))
        return added

    def _new_names(self, pool: str, count: int) -> list[str]:
        """Never one that this fleet has used, so that a replica's counts and log are its own."""
        used = sum(replica.pool == pool for replica in self._replicas)
        return [f"{pool}-{index}" for index in range(used, used + count)]

    def _pool_to_scale(self, count: int, pool: str | None) -> str:
        known = self._config.pools
        if type(count) is not int or not 0 <= count <= MAX_REPLICAS:
            raise ValueError(f"replicas must be from 0 to {MAX_REPLICAS:,}, not {count!r}")
        if pool is None and len(known) > 1:
            raise ValueError(f"name the pool to scale: one of {list(known)}")
        return next(iter(known)) if pool is None else known_pool(pool, known)

    def _require_started(self, replicas: list[Replica]) -> None:
        if replica := next((replica for replica in replicas if replica.reason), None):
            log = self._run.log_of(replica.name)
            raise FleetError(f"{replica.name}: {replica.reason}. Its log is {log}")
