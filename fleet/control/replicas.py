"""The set of replicas: what is known of each, calls to its engine, and its start and restart."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, TypeVar

from fleet.config import Config
from fleet.control.health import GONE, Event, Health
from fleet.engine.protocol import EngineHandle, EngineInfo, Findings, WeightsDamaged
from fleet.errors import FleetError, RequestRefused, explain
from fleet.runs.writer import RunWriter
from fleet.sync.layout import Need, Shares
from fleet.sync.staging import Store
from fleet.types import Load, ReplicaState, ReplicaStatus

HEARTBEAT_EVERY_SECONDS = 2.0
INTERRUPT_EVERY_SECONDS = 0.25  # again, for a request that was still on its way to the engine
SLOWER = (
    4  # how many times its usual length a step of a reload may take, if that is above the stall
)
OVERDRAFT = 3  # restarts beyond the limit that it takes to find a prompt that crashes engines
HOUR = 3600
# A reload is watched in its own way, and a heartbeat would only queue behind it.
NEED_HEARTBEAT = {
    ReplicaState.STALE,
    ReplicaState.SERVING,
    ReplicaState.ASLEEP,
    ReplicaState.DRAINING,
}

T = TypeVar("T")
Examine = Callable[["Replica", int, Findings], None]
"""Acts on what a replica's workers found when they loaded a version."""


class Hardware(Protocol):
    """What the control plane needs of a cluster. Ray provides it, and scripts do in tests."""

    def nodes(self) -> set[str]:
        """The nodes on which replicas are reserved."""

    async def reserve(self, pool: str, replicas: Sequence[str]) -> None:
        """Reserve room for all of these replicas, or for none."""

    def launch(self, pool: str, replica: str, restarts: int) -> EngineHandle:
        """Start a process for the replica's engine, and kill its previous one."""

    async def release(self, replica: str, *, gently: bool) -> None:
        """Stop the replica's engine and give up its room."""

    def open_store(self, node: str) -> Store: ...


class ReplicaLost(FleetError):
    """The replica left service during a call. Its health already says so."""


@dataclass(eq=False)
class Replica:
    name: str
    pool: str
    profile: str
    frozen: bool = False
    """Whether its pool has a model of its own, which stays at version 0."""
    health: Health = field(default_factory=Health)
    reason: str | None = None
    """Why it is out of service."""
    engine: EngineHandle = field(init=False, repr=False)
    info: EngineInfo | None = None
    """Of its latest engine. None until the first has started."""
    version: int | None = None
    """The version that it holds. None while that is in doubt."""
    findings: Findings = field(default_factory=Findings)
    failed_checks: set[str] = field(default_factory=set)
    """Since its start or its last load. While guards only record, it serves all the same."""
    """Of its last load."""
    layout_id: str | None = None
    """Of the image that its engine loaded last."""
    lora_rank: int = 0
    """The largest adapter that its latest engine has room for."""
    in_flight: int = 0
    load: Load | None = None
    """At its last heartbeat."""
    rollouts: int = 0
    non_finite: int = 0
    failing_prompts: set[int] = field(default_factory=set)
    """Hashes of the prompts that gave a non-finite rollout. All three count from its last load."""
    suspects: int = 0
    """Its requests whose prompts were in flight at an earlier crash."""
    silent: bool = False
    """Whether it last left service without an answer, as when it froze or its node was lost."""
    released: bool = False
    """Whether it is gone, and its engine has been stopped."""
    epoch: int = 0
    """Grows whenever it is taken out of service, which voids the calls that it was answering."""
    deadlines: set[asyncio.Timeout] = field(default_factory=set)
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def state(self) -> ReplicaState:
        return self.health.state

    @property
    def nodes(self) -> set[str]:
        return {rank.node for rank in self.info.ranks} if self.info else set()

    @property
    def capacity(self) -> int:
        return self.info.capacity if self.info else 0

    @property
    def status(self) -> ReplicaStatus:
        info = None if self.state in (ReplicaState.STARTING, *GONE) else self.info
        return ReplicaStatus(
            name=self.name,
            pool=self.pool,
            profile=self.profile,
            state=self.state,
            version=self.version if info else None,
            pid=info.pid if info else None,
            node=info.address if info else None,
            kernel=self.findings.kernel,
            max_model_len=self.info.max_model_len if self.info else None,
            restarts=self.health.restarts,
            reason=self.reason,
            frozen=self.frozen,
            load=self.load if info else None,
        )

    def void_calls(self) -> None:
        self.epoch += 1
        self.version = None
        for deadline in self.deadlines:
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time())


def needs_of(replicas: Iterable[Replica]) -> dict[str, Need]:
    """By node, the shares that its store must hold for these replicas."""
    needs: dict[str, Need] = {}
    for replica in replicas:
        for node, share in replica.info.ranks if replica.info and not replica.frozen else ():
            needs[node] = needs.get(node, Need()) | {share}
    return needs


class ReplicaSet:
    """Every replica that the fleet has had, and the one place where their health changes."""

    def __init__(self, config: Config, run: RunWriter, load_seconds: float) -> None:
        self.all: list[Replica] = []
        self.load_seconds = load_seconds
        """The deadline of a step of a publish of which nothing is known."""
        self.halted: str | None = None
        """Why the fleet does no more work."""
        self.lora_ranks = dict.fromkeys(config.policy_pools, config.lora.rank if config.lora else 0)
        """By pool, the largest adapter that an engine is started with room for. 0 for none."""
        self.may_start = asyncio.Event()
        """Clear while a colocated trainer has the GPUs, where a new engine would find no room."""
        self.may_start.set()
        self.shares = Shares()
        self.on_change: Callable[[Replica | None], None] = lambda _: None
        self.config, self.run = config, run
        self._changed = asyncio.Event()

    def __iter__(self) -> Iterator[Replica]:
        return iter(self.all)

    def having(self, state: ReplicaState) -> list[Replica]:
        return [replica for replica in self if replica.state is state]

    def staying(self) -> list[Replica]:
        """The replicas that serve, or may serve again."""
        return [r for r in self if r.state not in (*GONE, ReplicaState.DRAINING)]

    def of_policy(self, state: ReplicaState | None = None) -> list[Replica]:
        """The replicas that are published to: those in this state, or else those that stay."""
        return [r for r in (self.having(state) if state else self.staying()) if not r.frozen]

    def may_serve(self, pools: Container[str]) -> bool:
        """Whether a request may wait for a replica of these pools."""
        return not self.halted and any(r.pool in pools and r.health.may_serve for r in self)

    def report(self, replica: Replica, event: Event, reason: str | None = None) -> None:
        """Advance a replica's state machine, and record what users should know of that."""
        before, limit = replica.health, self.config.recovery.max_restarts
        replica.health = before.after(event, limit + OVERDRAFT * bool(limit and replica.suspects))
        if replica.health == before or self.halted:
            return self._notify(replica)
        if event in (Event.SUSPECT, Event.BROKEN, Event.RECONFIGURED) or replica.state in GONE:
            replica.void_calls()
        if replica.state is ReplicaState.FAILED and before.has_started:
            reason = f"{reason}, after {before.restarts} restart(s)"
        if reason:
            replica.reason = reason
            state = "restarting" if replica.state is ReplicaState.STARTING else replica.state
            planned = {"planned": True} if event is Event.RECONFIGURED else {}
            self.run.event(f"replica_{state}", replica=replica.name, reason=reason, **planned)
        elif event is Event.VERIFIED and replica.reason:
            replica.reason = None
            self.run.event("replica_readmitted", replica=replica.name, version=replica.version)
        if replica.state is ReplicaState.FAILED:
            self._require_minimum()
        self._notify(replica)

    async def call(
        self, replica: Replica, doing: str, seconds: float | None, call: Callable[[], Awaitable[T]]
    ) -> T:
        """Call an engine. A failure or an overrun takes its replica out of service.

        Raises ReplicaLost then, and as soon as anything else takes it out.
        """
        epoch = replica.epoch
        try:
            async with asyncio.timeout(seconds) as deadline:
                replica.deadlines.add(deadline)
                try:
                    return await call()
                finally:
                    replica.deadlines.remove(deadline)
        except (RequestRefused, WeightsDamaged):
            raise
        except Exception as error:
            if replica.epoch == epoch:
                replica.silent = isinstance(error, TimeoutError | ConnectionError)
                self.report(replica, Event.BROKEN, explain(error, doing, seconds or math.inf))
            raise ReplicaLost(f"{replica.name}: {replica.reason}") from error

    async def call_in_steps(
        self, replica: Replica, doing: str, call: Callable[[], Awaitable[T]]
    ) -> T:
        """The same for a load or a canary, which may take any time while it makes progress."""
        watching = asyncio.create_task(self._watch(replica, doing))
        try:
            return await self.call(replica, doing, None, call)
        finally:
            watching.cancel()

    async def _watch(self, replica: Replica, doing: str) -> None:
        clock, stall = asyncio.get_running_loop().time, self.config.timeouts.stall
        engine, epoch, steps, since = replica.engine, replica.epoch, None, clock()
        with suppress(ReplicaLost):  # which ends the call too
            while True:
                await asyncio.sleep(min(HEARTBEAT_EVERY_SECONDS, stall))
                now = await self.call(replica, f"a heartbeat while {doing}", stall, engine.progress)
                if now.steps != steps:
                    steps, since = now.steps, clock()
                limit = max(stall, min(SLOWER * now.usual_seconds, self.load_seconds))
                if clock() - since >= limit and replica.epoch == epoch:
                    replica.silent = True
                    reason = f"{doing} made no progress in {limit:.3g} s"
                    return self.report(replica, Event.BROKEN, reason)

    async def drain(self, replica: Replica, version: int) -> None:
        """Empty a replica to which the router admits nothing more.

        Requests that may continue under `version` are interrupted. The rest finish or time out.
        """
        staleness, seconds = self.config.max_staleness, self.config.timeouts.heartbeat
        interrupt = partial(replica.engine.interrupt, version - staleness)
        while replica.in_flight:
            if staleness and replica.version is not None:
                with suppress(ReplicaLost):  # which ends its requests too
                    await self.call(replica, "interrupting", seconds, interrupt)
            with suppress(TimeoutError):
                await asyncio.wait_for(replica.idle.wait(), INTERRUPT_EVERY_SECONDS)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for what starts and loads bring about. They have deadlines and a limited number."""
        while not condition():
            self.check()
            await self._changed.wait()

    def note_release(self, replica: Replica) -> None:
        replica.released = True
        self._notify()

    def halt(self, reason: str) -> None:
        if not self.halted:
            self.halted = reason
            self._notify()

    def check(self) -> None:
        if self.halted:
            raise FleetError(self.halted)

    def reasons(self) -> str:
        out = (r for r in self if r.reason and r.state is not ReplicaState.REMOVED)
        return "; ".join(f"{replica.name}: {replica.reason}" for replica in out)

    def why_none_serves(self) -> str:
        return self.halted or f"no replica is in service. {self.reasons()}"

    def _require_minimum(self) -> None:
        if (left := len(self.of_policy())) < (minimum := self.config.recovery.min_replicas):
            self.halt(
                f"the fleet has stopped: {left} replica(s) can still serve, and "
                f"recovery.min_replicas is {minimum}. {self.reasons()}"
            )
            self.run.event("halted", reason=self.halted)

    def _notify(self, replica: Replica | None = None) -> None:
        if replica:
            replica.changed.set()
        self._changed.set()
        self._changed = asyncio.Event()
        self.on_change(replica)


class Supervisor:
    """Starts each replica's engine, sends it heartbeats, restarts it, and at last releases it."""

    def __init__(self, replicas: ReplicaSet, hardware: Hardware, examine: Examine) -> None:
        self._config, self._run, self._replicas = replicas.config, replicas.run, replicas
        self._hardware, self._examine = hardware, examine
        self._working_ranks = dict(replicas.lora_ranks)
        """By pool, a LoRA rank with which its engines are known to start."""

    async def supervise(self, replica: Replica) -> None:
        """Until the replica has failed for good or been removed."""
        clock, rate = asyncio.get_running_loop().time, self._config.recovery.max_restarts / HOUR
        since = clock()
        while replica.state not in GONE and not self._replicas.halted:
            if (clock() - since) * rate >= 1 and replica.state is not ReplicaState.STARTING:
                self._replicas.report(replica, Event.EXCUSED)
                since = clock()
            replica.changed.clear()
            with suppress(ReplicaLost):  # its health says what comes next
                if replica.state is ReplicaState.STARTING:
                    if self._replicas.may_start.is_set():
                        await self._start(replica)
                    else:
                        await self._replicas.may_start.wait()
                    since = clock()
                elif replica.state is ReplicaState.DRAINING and not replica.in_flight:
                    self._replicas.report(replica, Event.DRAINED, "the pool was scaled down")
                else:
                    await self._heartbeat(replica)
        if replica.state in GONE:
            await self._hardware.release(replica.name, gently=False)
            self._replicas.note_release(replica)

    async def _start(self, replica: Replica) -> None:
        if replica.frozen:
            await self._start_engine(replica)
            return self._replicas.report(replica, Event.STARTED)
        ranks, pool = self._replicas.lora_ranks, replica.pool
        rank = replica.lora_rank = ranks[pool]
        try:
            await self._start_engine(replica)
        except ReplicaLost:
            if rank > self._working_ranks[pool]:  # an adapter must not cost a pool its engines
                ranks[pool] = self._working_ranks[pool]
        else:
            self._working_ranks[pool] = max(self._working_ranks[pool], rank)
            ranks[pool] = max(ranks[pool], rank)
            self._replicas.report(replica, Event.STARTED)

    async def _start_engine(self, replica: Replica) -> None:
        replica.engine = self._hardware.launch(replica.pool, replica.name, replica.health.restarts)
        start, epoch = partial(replica.engine.start, replica.lora_rank), replica.epoch
        info = await self._replicas.call(replica, "starting", self._config.timeouts.start, start)
        where = {"pid": info.pid, "node": info.address}
        self._run.event("replica_started", replica=replica.name, profile=replica.profile, **where)
        replica.findings, replica.failed_checks, replica.layout_id = Findings(), set(), None
        self._examine(replica, 0, info.findings)
        shares, seconds = self._replicas.shares, self._replicas.load_seconds
        is_known = replica.frozen or shares.ids >= {rank.share for rank in info.ranks}
        if replica.epoch == epoch and not is_known:
            shares.add(
                await self._replicas.call(replica, "starting", seconds, replica.engine.shares)
            )
        if replica.epoch != epoch:
            raise ReplicaLost(f"{replica.name}: {replica.reason}")
        replica.info, replica.version = info, 0

    async def _heartbeat(self, replica: Replica) -> None:
        try:
            async with asyncio.timeout(HEARTBEAT_EVERY_SECONDS):
                await replica.changed.wait()
        except TimeoutError:
            if replica.state in NEED_HEARTBEAT or replica.in_flight:
                seconds = self._config.timeouts.heartbeat
                ping = replica.engine.ping
                replica.load = await self._replicas.call(replica, "a heartbeat", seconds, ping)
