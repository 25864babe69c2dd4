"""Put a version on replicas: drain each, load it, verify it, and admit those that pass.

A publish does this with a new version. Rollbacks, restarts and joins do it with the one in service.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import NamedTuple, TypeVar

from fleet.control.health import GONE, LOADABLE, Event
from fleet.control.replicas import Replica, ReplicaLost, ReplicaSet, needs_of
from fleet.control.verify import CanaryCheck, ConversionCheck, Guards, TrainerScores, too_far
from fleet.control.versions import Version, Versions
from fleet.engine import canary
from fleet.engine.canary import Probe
from fleet.engine.protocol import Image
from fleet.errors import PublishRejected, RequestRefused
from fleet.sync.adapter import is_factor
from fleet.sync.staging import Held, Stores
from fleet.types import ReplicaState

STAGES = ("drain", "load", "verify")

T = TypeVar("T")


class Votes(NamedTuple):
    """The replicas of one pool that tried a version."""

    passing: list[Replica]
    failing: list[Replica]
    silent: list[Replica]
    """They froze, or their node or its store was lost, which says nothing of the weights."""


class Reload:
    """One attempt with one version. A replica that has passed so far stays RELOADING."""

    def __init__(
        self,
        guards: Guards,
        version: Version,
        images: dict[str, Held],
        trainer: TrainerScores | None,
        arbiters: Container[Replica] = (),
    ) -> None:
        """`images` has the version's image, on each node that has one."""
        self.version, self.canary = version, CanaryCheck(guards, version, trainer, arbiters)
        self.conversion = ConversionCheck(guards, version, arbiters)
        self._arbiters, self._silent = arbiters, set[Replica]()
        self._cold, self._woken, self._proven = set[Replica](), set[Replica](), set[Replica]()
        self.tried: list[Replica] = []
        self.seconds = dict.fromkeys(STAGES, 0.0)
        self._replicas, self._guards = guards.replicas, guards
        self._images, self._trainer = images, trainer

    def reaches(self, replica: Replica) -> bool:
        """Whether each of the replica's ranks can find its share on its node."""
        needs, images = needs_of([replica]).items(), self._images
        return not self.version.weights or all(
            n in images and images[n].need >= v for n, v in needs
        )

    def can_load(self, replica: Replica) -> bool:
        is_for_it = replica.frozen == self.version.frozen
        return is_for_it and replica.state in LOADABLE and self.reaches(replica)

    def passing(self, pool: str | None = None) -> list[Replica]:
        loaded = (replica for replica in self.tried if replica.state is ReplicaState.RELOADING)
        return [replica for replica in loaded if pool in (None, replica.pool)]

    def verified(self, pool: str | None = None) -> list[Replica]:
        """The same, less those that failed the canary while guards only record."""
        return [replica for replica in self.passing(pool) if replica in self.canary.probes]

    def failed_pools(self) -> dict[str, Votes]:
        """Those in which the version lacks a majority, which is what bad weights look like."""
        pools = defaultdict[str, Votes](lambda: Votes([], [], []))
        for replica in self.tried:
            if replica.state is ReplicaState.RELOADING:
                pools[replica.pool].passing.append(replica)
            elif replica in self._silent and replica.state is not ReplicaState.REMOVED:
                pools[replica.pool].silent.append(replica)
            elif replica.state is not ReplicaState.REMOVED:
                pools[replica.pool].failing.append(replica)
        return {pool: votes for pool, votes in pools.items() if not self._carries(votes)}

    def undecided(self) -> list[Replica]:
        """One for each pool whose replicas differ, when nothing tells which side is right."""
        tied = self.canary.tied | self.conversion.tied
        return [
            failing[-1]
            for pool, (passing, failing, _) in self.failed_pools().items()
            if failing and (pool in tied or len(passing) == len(failing))
        ]

    def failure(self) -> str | None:
        """Why the version cannot be put in service, if it cannot."""
        for pool, (passing, failing, silent) in self.failed_pools().items():
            reasons = "; ".join(f"{r.name}: {r.reason}" for r in (failing + silent)[:4])
            answers = (
                f"only {len(passing)} of {len(passing) + len(failing)} replicas of {pool} did. "
            )
            return answers * bool(passing) + reasons
        return None if self.passing() else "no replica could load them"

    def _carries(self, votes: Votes) -> bool:
        """Half is enough if the rest only crashed or loaded wrongly, or if a third party agrees."""
        passing, failing, _ = votes
        if not passing or len(passing) != len(failing):
            return len(passing) > len(failing)
        confirmed = self._trainer or any(replica in self._arbiters for replica in passing)
        return bool(confirmed) or self.canary.failed.isdisjoint(failing)

    async def load_in_waves(self, *, one_first: bool, rolling: bool) -> None:
        """Load a new version. When rolling, half of each pool goes on serving the old one."""
        if one_first:
            await self.load(self._one_per_pool(sparing=0))
            await self.load(self._one_per_pool(sparing=1))  # the first may have been at fault
            if any(not votes.passing for votes in self.failed_pools().values()):
                return
        done = await self._load_half() if rolling else set()
        await self.load(r for rest in self._untried().values() for r in rest if r.pool not in done)
        self.compare_peers()

    async def load(self, replicas: Iterable[Replica]) -> None:
        """Load these at once, with every check that needs no peer."""
        ends = dict.fromkeys(STAGES, began := time.monotonic())  # a stage ends with its slowest
        await asyncio.gather(*(self._load(replica, ends) for replica in replicas))
        await self.canary.check_against_trainer(self.verified())
        ends["verify"] = time.monotonic()
        for stage, end in ends.items():
            self.seconds[stage] += max(0.0, end - began)
            began = max(began, end)

    def compare_peers(self) -> None:
        for pool in dict.fromkeys(replica.pool for replica in self.verified()):
            self.canary.check_against_peers(pool, self.verified(pool))
        self.conversion.compare(self.passing())

    async def load_again(self, replica: Replica, *, scrambled: bool = False) -> Probe:
        """Load a replica that is passing this reload or another, and return its canary."""
        if replica.state is ReplicaState.RELOADING:
            await self._load_weights(replica, scrambled=scrambled)
            self._proven.add(replica)
        if replica.state is not ReplicaState.RELOADING:
            raise ReplicaLost(f"{replica.name}: {replica.reason}")
        return await self._probe(replica)

    def admit(self) -> None:
        """Put the replicas that passed in service."""
        number = self.version.number
        gaps = {replica: self.canary.gaps[replica] for replica in self.verified()}
        sizes = Counter(replica.pool for replica in gaps)
        checks = {replica: self._checks_of(replica, sizes[replica.pool] > 1) for replica in gaps}
        self._guards.record_passes(number, gaps, checks)
        self.version.baselines = self.canary.baselines
        self.version.conversions = self.conversion.baselines
        for replica in self.passing():
            replica.version, replica.rollouts, replica.non_finite = number, 0, 0
            replica.failing_prompts.clear()
            self._replicas.report(replica, Event.VERIFIED)

    def abandon(self) -> None:
        """The replicas that passed and were not admitted hold a version that is not in service."""
        for replica in self.passing():
            self._replicas.report(replica, Event.OUTDATED)

    def _checks_of(self, replica: Replica, has_peers: bool) -> list[str]:
        """Those that it has passed. A canary that was compared only with itself has met no peer."""
        layout = self.version.weights.layout if self.version.weights else None
        has_adapter = layout and is_factor(next(reversed(layout.manifest)))
        # A cold start loads nothing, unless it goes through the reload proof.
        proven = replica in self._proven and not replica.frozen
        loaded = proven or (replica not in self._cold and not replica.frozen)
        earlier = self.version.baselines.get(replica.pool)
        ran = {
            "digests": loaded,
            "ledger": loaded and (has_adapter or (replica.info and replica.info.whole)),
            "conversion": loaded,
            "adapter": has_adapter,
            "base": layout and not layout.has_base,
            "audit": True,
            "wake": replica in self._woken and not replica.frozen,
            "reload": proven,
            "canary": True,
            "peers": has_peers or (earlier and earlier.only_source is not replica),
            "trainer": "trainer_gap" in self.canary.gaps[replica],
        }
        return [name for name, has in ran.items() if has and name not in replica.failed_checks]

    def _untried(self) -> dict[str, list[Replica]]:
        pools, tried = defaultdict(list), set(self.tried)
        for replica in self._replicas:
            if self.can_load(replica) and replica not in tried:
                pools[replica.pool].append(replica)
        return pools

    def _one_per_pool(self, sparing: int) -> list[Replica]:
        """One for each pool that has none passing, if that leaves `sparing` others untouched."""
        pools = self._untried().items()
        return [rest[0] for pool, rest in pools if len(rest) > sparing and not self.passing(pool)]

    async def _load_half(self) -> set[str]:
        """Returns the pools in which all of those passed. Without a trainer, two must agree."""
        enough, untried, half = 1 if self._trainer else 2, self._untried(), list[Replica]()
        for pool, replicas in untried.items():
            passed = len(self.passing(pool))
            half += replicas[: max(enough - passed, (len(replicas) - passed + 1) // 2)]
        await self.load(half)
        doubted = {replica.pool for replica in set(self.tried).difference(self.passing())}
        return {pool for pool in untried.keys() - doubted if len(self.passing(pool)) >= enough}

    async def _load(self, replica: Replica, ends: dict[str, float]) -> None:
        if not self.can_load(replica):
            return
        if just_started := self.version.number == replica.version == 0:
            (self._proven if self._guards.enforced else self._cold).add(replica)
        if replica.state is ReplicaState.ASLEEP:
            self._woken.add(replica)
        self._replicas.report(replica, Event.LOADING)
        self.tried.append(replica)
        await self._replicas.drain(replica, self.version.number)
        ends["drain"] = time.monotonic()
        if replica.state is ReplicaState.QUARANTINED:  # by its last requests. This load mends that
            self._replicas.report(replica, Event.LOADING)
        if replica.state is not ReplicaState.RELOADING:
            self.tried.remove(replica)  # it was lost before it met these weights
            return
        replica.version = None
        with suppress(ReplicaLost):
            if not just_started:
                replica.failed_checks.clear()
                await self._load_weights(replica)
            ends["load"] = time.monotonic()
            loaded = replica.state is ReplicaState.RELOADING
            if loaded and self._guards.has_the_checkpoint(replica, self.version):
                self.canary.check_alone(replica, await self._probe(replica))

    async def _load_weights(self, replica: Replica, *, scrambled: bool = False) -> None:
        number, image = self.version.number, None
        known, replica.layout_id = replica.layout_id, None
        if weights := self.version.weights:
            paths = {node: self._images[node].path for node in replica.nodes}
            layout = None if weights.layout.id == known else weights.layout
            checkpoint, known = self.version.checkpoint.get(replica.pool), weights.layout.id
            image = Image(paths, layout, weights.sums, scrambled, checkpoint)
        doing, load = f"loading version {number}", partial(replica.engine.reload, number, image)
        try:
            findings = await self._call(replica, doing, load)
        except RequestRefused as refusal:
            self._silent.add(replica)
            self._replicas.report(replica, Event.STRANDED, str(refusal))
        else:
            replica.layout_id = known
            self._guards.examine(replica, number, findings)

    async def _probe(self, replica: Replica) -> Probe:
        return await self._call(replica, "the canary", replica.engine.probe)

    async def _call(self, replica: Replica, doing: str, call: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._replicas.call_in_steps(replica, doing, call)
        except ReplicaLost:
            if replica.silent:
                self._silent.add(replica)
            raise


@dataclass
class Reloader:
    """Keeps every replica on the version in service, and proves a new version by reloading it."""

    replicas: ReplicaSet
    guards: Guards
    versions: Versions
    stores: Stores

    async def keep_restoring(self) -> None:
        while True:
            await self.replicas.until(self._in_need)
            async with self.versions.lock:
                await self.restore()

    async def restore(self) -> None:
        """Reload each stale or quarantined replica once. The caller holds the versions' lock."""
        in_need = defaultdict[Version, list[Replica]](list)
        for replica in self._in_need():
            in_need[self.versions.of(replica)].append(replica)
        await asyncio.gather(*starmap(self._restore, in_need.items()))

    async def _restore(self, version: Version, replicas: list[Replica]) -> None:
        reload = await self._of(version, replicas)
        reason = f"its node cannot get version {reload.version.number}, so it awaits a publish"
        for replica in replicas:
            if not reload.can_load(replica):
                self.replicas.report(replica, Event.STRANDED, reason)
        await reload.load(replicas)
        reload.compare_peers()
        reload.admit()

    def free_stores(self) -> None:
        """Those of nodes that have no replica any more. The caller holds the versions' lock."""
        needs = needs_of(replica for replica in self.replicas if replica.state not in GONE)
        self.stores.free(self.versions.current.weights, needs.keys())

    async def prove(self, reload: Reload) -> None:
        """Check a new version for which no trainer gave scores. Raises PublishRejected.

        Replicas that share a fault agree with each other. But such a fault makes the canary jump,
        or leaves it just as it was. One replica of the pool then loads other weights and the new
        ones again, and what it finds holds for all that agreed with it.
        """
        for pool, baseline in [*reload.canary.baselines.items()]:
            for replica in reload.verified(pool):
                with suppress(ReplicaLost):  # then the next one tries
                    await self._prove_on(replica, reload, baseline.probe)
                    break

    async def _prove_on(self, replica: Replica, reload: Reload, probe: Probe) -> None:
        old, new, pool = self.versions.current, reload.version, replica.pool
        if pool in old.baselines:
            before = old.baselines[pool].probe
            if canary.gap_between(probe, before) > self.guards.trainer_limit(pool):
                # A lasting fault spoils the old version too, and a passing one is gone by now.
                if (rollback := await self._of(old, [replica])).reaches(replica):
                    try:
                        self._expect(replica, old, await rollback.load_again(replica), before)
                    finally:  # a store shows one version at a time
                        await self._of(new, [replica])
            elif canary.identical(probe, before) and old.sums != new.sums:
                if canary.identical(await reload.load_again(replica, scrambled=True), probe):
                    self._disprove(replica, new, canary.UNMOVED)
            else:
                return
        self._expect(replica, new, await reload.load_again(replica), probe)

    def _expect(self, replica: Replica, version: Version, probe: Probe, earlier: Probe) -> None:
        limit = self.guards.peer_limit(replica.pool)
        if defect := canary.defect(probe, version.number):
            self._disprove(replica, version, defect)
        elif (gap := canary.gap_between(probe, earlier)) > limit:
            self._disprove(replica, version, too_far(gap, "those of its earlier load", limit))

    def _disprove(self, replica: Replica, version: Version, detail: str) -> None:
        self.guards.fail(replica, version.number, "reload", detail)
        if self.guards.enforced:
            raise PublishRejected(f"{replica.name}: {replica.reason}")

    async def _of(self, version: Version, replicas: list[Replica]) -> Reload:
        weights = version.weights
        images = await self.stores.images(weights, needs_of(replicas)) if weights else {}
        return Reload(self.guards, version, images, None)

    def _in_need(self) -> list[Replica]:
        self.replicas.check()
        return [r for r in self.replicas if r.health.needs_load and self.versions.of(r).is_loadable]
