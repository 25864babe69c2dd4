"""A publish: stage the weights on every node, reload the replicas, and commit or roll back."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fleet.control.health import LOADABLE, Event
from fleet.control.reload import Reload, Reloader
from fleet.control.replicas import Replica, ReplicaSet, needs_of
from fleet.control.router import Router
from fleet.control.turns import Turns
from fleet.control.verify import ScoreReply, ScoreRequest, TrainerScores
from fleet.control.versions import Version
from fleet.errors import PublishRejected
from fleet.sync.adapter import ranks_of
from fleet.sync.checksum import Sums
from fleet.sync.layout import Layout, Need
from fleet.sync.manifest import Manifest
from fleet.sync.staging import Held, Origin, Sent, Staging, StoredWeights
from fleet.sync.transports import BucketRef
from fleet.types import PublishReport, ReplicaState


@dataclass
class Pending:
    """The publish in progress."""

    version: Version
    weights: StoredWeights
    adapter: Manifest
    trainer: TrainerScores | None
    sent: list[Sent] = field(default_factory=list)
    """By rank of the trainer."""
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    began: float = field(default_factory=time.monotonic)


class Publisher:
    """A trainer calls `lay_out` once. For each publish it calls `begin`, then `write` for each
    bucket, and then `commit` or `reject`.
    """

    def __init__(self, reloader: Reloader, router: Router, turns: Turns) -> None:
        self._replicas = replicas = reloader.replicas
        self._turns = turns
        self._config, self._run, self._router = replicas.config, replicas.run, router
        self._versions, self._stores, self._reloader = reloader.versions, reloader.stores, reloader
        self._ids = itertools.count(1)
        self._pending: Pending | None = None
        self._crashed: list[Replica] = []
        """Those that rejected weights crashed. Without them, the same weights might pass."""

    async def lay_out(self, manifest: Manifest) -> Layout:
        async with self._versions.lock:
            self._check()
            return await self._replicas.shares.lay_out(manifest)

    async def begin(self, adapter: Manifest, has_reference: bool, origins: list[Origin]) -> Staging:
        """Replaces any publish still being staged, so a trainer that died blocks nobody."""
        async with self._versions.lock:
            self._check()
            await self._drop()
            _check_adapter(self._replicas, adapter)
            current, layout = self._versions.current, self._replicas.shares.layout
            assert layout
            if len({origin.adapter_only for origin in origins}) > 1:
                raise PublishRejected("the trainer's ranks differ in adapter_only")
            layout = layout.extended(adapter, alone=origins[0].adapter_only)
            weights = StoredWeights(next(self._ids), layout, origins)
            version = Version(current.number + 1, weights, checkpoint=current.checkpoint)
            deadlines = self._replicas.load_seconds, self._config.timeouts.stall
            trainer = TrainerScores(*deadlines) if has_reference else None
            self._pending = Pending(version, weights, adapter, trainer)
            deltas = self._config.weights.deltas
            return await self._stores.begin(weights, self._needs(), current.weights, deltas=deltas)

    async def write(self, publish_id: int, refs: Mapping[str, BucketRef]) -> int:
        """Have these nodes fetch a bucket. Returns how many of them did."""
        weights = self._staged(publish_id).weights
        return await self._stores.write(weights, refs, self._config.timeouts.reload)

    async def commit(self, publish_id: int, sums: Sums, sent: list[Sent]) -> PublishReport:
        report = await self._commit(publish_id, sums, sent)
        await asyncio.to_thread(self._run.save_ended_steps)
        return report

    async def _commit(self, publish_id: int, sums: Sums, sent: list[Sent]) -> PublishReport:
        async with self._versions.changing():
            pending = self._staged(publish_id)
            self._turns.end_for_a_publish()
            try:
                pending.weights.sums, pending.sent = sums, sent
                for transport, reason in {
                    one.transport: one.failure for one in sent if one.failure
                }.items():
                    self._run.event("transport_failed", transport=transport, reason=reason)
                await self._until_started(self._crashed)
                self._crashed = []
                await self._replicas.until(lambda: any(map(self._replicas.of_policy, LOADABLE)))
                images = await self._seal(pending)
                await _make_room_for_adapter(self._replicas, pending)
                pending.seconds["stage"] = time.monotonic() - pending.began
                report = await self._install(pending, images)
            finally:
                await self._drop()
            if not self._config.weights.rolling:
                return report
            await self._reloader.restore()  # the half that went on serving
            serving = self._replicas.of_policy(ReplicaState.SERVING)
            return replace(report, replicas=[replica.name for replica in serving])

    async def reject(self, publish_id: int | None, reason: str) -> None:
        self._run.event("publish_rejected", version=self._versions.current.number, reason=reason)
        async with self._versions.lock:
            if self._find(publish_id):
                await self._drop()

    async def next_to_score(self, publish_id: int) -> ScoreRequest | None:
        """What the trainer must score for the commit to go on. None once the commit has ended."""
        pending = self._find(publish_id)
        return await pending.trainer.requests.get() if pending and pending.trainer else None

    def scored(self, publish_id: int, reply: ScoreReply) -> None:
        if (pending := self._find(publish_id)) and pending.trainer:
            pending.trainer.replies.put_nowait(reply)

    async def _seal(self, pending: Pending) -> dict[str, Held]:
        """Meanwhile the trainer scores the last canary, most of which a small step will repeat."""
        sealing = asyncio.create_task(self._stores.seal(pending.weights, self._needs()))
        try:
            if pending.trainer:
                baselines = self._versions.current.baselines.values()
                await pending.trainer.score(baseline.probe for baseline in baselines)
        finally:
            images = await sealing
        return images

    async def _install(self, pending: Pending, images: dict[str, Held]) -> PublishReport:
        """One crash or a disagreement may be a replica's own fault, which would not come twice.

        If replicas still differ at the second attempt, a cold start of one of them decides.
        """
        arbiters: list[Replica] = []
        crashes: list[Replica] = []
        for attempt in itertools.count(1):
            version, trainer = pending.version, pending.trainer
            reload = Reload(self._reloader.guards, version, images, trainer, arbiters)
            failed, undecided = list[Replica](), list[Replica]()
            absent = [
                r for r in self._replicas.of_policy(ReplicaState.STARTING) if r.health.has_started
            ]
            try:
                if report := await self._attempt(reload, pending):
                    return report
                failure, undecided = reload.failure(), reload.undecided()
                failed = [r for v in reload.failed_pools().values() for r in v.failing + v.silent]
                failed = failed or self._replicas.of_policy(ReplicaState.STARTING)
            except PublishRejected as rejection:
                failure = str(rejection)
            finally:
                reload.abandon()
            crashes += (crashed := [r for r in failed if r.state is ReplicaState.STARTING])
            if touched := [replica.name for replica in reload.tried]:
                number = self._versions.current.number
                self._run.event("rolled_back", version=number, replicas=touched)
            for replica in () if pending.weights.layout.has_base else reload.tried:
                if replica.health.stranded:  # by the checkpoint, which a rollback may not need
                    self._replicas.report(replica, Event.OUTDATED)
            await self._reloader.restore()
            lone_crash = crashed and (len(failed) == 1 or not reload.tried)
            absent = [r for r in absent if r.pool in {one.pool for one in failed}]
            absent = absent if len(absent) >= len(failed) else []  # or they could not outvote them
            if attempt == 2 and undecided:
                arbiters, why = undecided, f"for a cold start to decide on version {version.number}"
                await asyncio.gather(*(_restart(self._replicas, r, pending, why) for r in arbiters))
            elif attempt > 1 or not (lone_crash or undecided or absent):
                break
            await self._until_started(crashed + absent + arbiters)
            images = await self._stores.seal(pending.weights, self._needs())
        for replica in crashes if len(crashes) > 1 else ():  # the weights did that
            self._replicas.report(replica, Event.EXCUSED)
            self._crashed.append(replica)
        raise PublishRejected(f"the weights did not pass: {failure}")

    async def _attempt(self, reload: Reload, pending: Pending) -> PublishReport | None:
        await self._load(reload, pending)
        if reload.failure():
            return None
        with self._router.closed():
            await self._drain_the_rest(pending)
            if reload.failure():
                return None
            report = self._advance(pending, reload)
            await asyncio.to_thread(self._run.flush)  # before any rollout can name the version
            return report

    async def _until_started(self, replicas: list[Replica]) -> None:
        await self._replicas.until(lambda: ReplicaState.STARTING not in {r.state for r in replicas})

    async def _load(self, reload: Reload, pending: Pending) -> None:
        current, settings = self._versions.current, self._config.weights
        no_way_back = current.weights and not self._stores.holds(current.weights, self._needs())
        await reload.load_in_waves(
            one_first=bool(settings.verify_first or no_way_back),
            rolling=settings.rolling and current.is_loadable,
        )
        for stage, seconds in reload.seconds.items():
            pending.seconds[stage] += seconds
        if not (reload.failure() or pending.trainer):
            began = time.monotonic()
            await self._reloader.prove(reload)
            pending.seconds["verify"] += time.monotonic() - began

    async def _drain_the_rest(self, pending: Pending) -> None:
        """No request outlasts the version that it was admitted under."""
        began, number = time.monotonic(), pending.version.number
        if busy := [
            replica for replica in self._replicas if replica.in_flight and not replica.frozen
        ]:
            await asyncio.gather(*(self._replicas.drain(replica, number) for replica in busy))
        pending.seconds["drain"] += time.monotonic() - began

    def _advance(self, pending: Pending, reload: Reload) -> PublishReport:
        """Without an await, so that every part sees one version or the other."""
        self._check()
        passing, sent = set(reload.passing()), pending.sent
        received = sum((one.received for one in sent), Counter[str]())
        transports = {one.transport for one in sent if not one.failure} - {"object_store"}
        report = PublishReport(
            version=pending.version.number,
            step=self._run.step,
            replicas=[replica.name for replica in self._replicas if replica in passing],
            bytes=max(received.values(), default=0),
            transport=max(transports, default="object_store"),
            seconds=dict(pending.seconds),
            rank_bytes={
                "read": max(one.read for one in sent),
                "sent": max(one.bytes for one in sent),
                "loaded": max(replica.findings.received for replica in passing),
            },
            whole=sorted(
                {name for replica in passing if replica.info for name in replica.info.whole}.union(
                    *(one.gathered for one in sent)
                )
            ),
            unstored=self._run.unstored,
        )
        missed = None if self._config.weights.rolling else f"it missed version {report.version}"
        for replica in self._replicas.of_policy():
            if replica.state is ReplicaState.SERVING:
                self._replicas.report(replica, Event.OUTDATED, missed)
            elif replica.health.stranded:
                self._replicas.report(replica, Event.OUTDATED)
        reload.admit()
        return self._versions.commit(pending.version, report)

    async def _drop(self) -> None:
        """End the publish in progress. The stores keep only the version in service."""
        if pending := self._pending:
            self._pending = None
            if pending.trainer:
                pending.trainer.requests.put_nowait(None)
            await self._stores.keep(self._versions.current.weights)
            self._reloader.free_stores()

    def _find(self, publish_id: int | None) -> Pending | None:
        pending = self._pending
        return pending if pending and pending.weights.publish_id == publish_id else None

    def _staged(self, publish_id: int) -> Pending:
        if not (pending := self._find(publish_id)):
            raise PublishRejected("a newer publish began before this one was whole")
        return pending

    def _needs(self) -> dict[str, Need]:
        return needs_of(self._replicas.of_policy())

    def _check(self) -> None:
        self._run.check()
        self._replicas.check()


def _check_adapter(replicas: ReplicaSet, manifest: Manifest) -> None:
    """Refuse a LoRA adapter that vLLM cannot serve, before anything is sent or restarted."""
    modules = ranks_of(manifest)
    for adaptable in {replica.info.adaptable for replica in replicas.of_policy() if replica.info}:
        for module in modules:
            if not adaptable:
                raise PublishRejected("vLLM has no LoRA support for this architecture")
            if module.rpartition(".")[2] not in adaptable:
                others = ", ".join(adaptable)
                raise PublishRejected(f"vLLM cannot adapt {module}. It can adapt: {others}")


async def _restart(replicas: ReplicaSet, replica: Replica, pending: Pending, why: str) -> None:
    replicas.report(replica, Event.LOADING)
    await replicas.drain(replica, pending.version.number)
    replicas.report(replica, Event.RECONFIGURED, why)


async def _make_room_for_adapter(replicas: ReplicaSet, pending: Pending) -> None:
    """vLLM makes room for an adapter only when an engine starts, so restart those that lack it."""
    rank = max(ranks_of(pending.adapter).values(), default=0)

    async def restart(replica: Replica) -> None:
        await _restart(replicas, replica, pending, f"to make room for an adapter of rank {rank}")

    def all_started() -> bool:
        return not replicas.of_policy(ReplicaState.STARTING)

    def lacking() -> list[Replica]:
        return [replica for replica in replicas.of_policy() if replica.lora_rank < rank]

    for pool, current in replicas.lora_ranks.items():
        replicas.lora_ranks[pool] = max(current, rank)
    while lacking():  # again only after a start that failed, and those are capped
        await replicas.until(all_started)
        if any(replicas.lora_ranks[replica.pool] < rank for replica in lacking()):
            raise PublishRejected(f"replicas did not start with LoRA. {replicas.reasons()}")
        await asyncio.gather(*map(restart, lacking()))
        await replicas.until(all_started)
