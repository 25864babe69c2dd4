"""A request's life: its attempts on verified replicas, continuing after a reload, and counting."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import xxhash

from fleet.control.health import Event
from fleet.control.replicas import Replica, ReplicaLost, ReplicaSet
from fleet.control.router import Pools, Router
from fleet.control.suspects import Suspect, Suspects
from fleet.control.verify import Guards
from fleet.engine.protocol import INTERRUPTED, Report, Request, WeightsDamaged
from fleet.errors import FleetError
from fleet.packed import WIDTH, Packed
from fleet.types import ErrorKind, ReplicaState

# A replica times its own requests out. One that cannot even do that is frozen.
GRACE_SECONDS = 30.0
ATTEMPTS = 3  # those that end in a crash have a limit of their own, for each prompt
SHARED_CHECK_SECONDS = 0.25
RETRIED = {ErrorKind.REPLICA_LOST, ErrorKind.WRONG_VERSION}
TOO_STALE = "too_stale"
OUTWAITED = "it waited to continue through more than max_staleness publishes"
CRASHES = "engines crashed on it, the last while it had nothing else to do"

T = TypeVar("T")


@dataclass
class Pieces:
    """Where the pieces of one rollout go."""

    report: Report
    has_begun: bool = False

    def send(self, piece: Packed) -> None:
        self.has_begun = True
        self.report(piece)


class Requests:
    def __init__(self, replicas: ReplicaSet, router: Router, guards: Guards) -> None:
        self._config, self._run, self._replicas = replicas.config, replicas.run, replicas
        self._router, self._guards, self._suspects = router, guards, Suspects(replicas)
        self._deadline = self._config.timeouts.rollout + GRACE_SECONDS
        self._reloaded_for: dict[Replica, int] = {}
        """The version under which each was last reloaded for its non-finite rollouts."""

    async def generate(
        self,
        fresh: Request,
        pools: Pools,
        prefixes: list[int],
        tag: str,
        record: Callable[[Packed], Packed],
        pieces: Pieces | None = None,
    ) -> Packed:
        """Each attempt is on one replica and one version. One that a reload interrupts goes on.

        Once a piece has gone out, the rollout cannot start over.
        """
        request, left, prompt = fresh, ATTEMPTS, fresh.begun.prompt_ids
        with self._suspects.following(fresh.begun) as suspect:
            while not suspect.is_guilty:
                known = suspect.crashes
                async with self._admit(pools, suspect, prefixes, request is not fresh) as replica:
                    if suspect.crashes != known:  # while it waited
                        continue
                    if replica and self._is_too_stale(request, replica):
                        if pieces and pieces.has_begun:
                            return record(_failed(prompt, ErrorKind.WRONG_VERSION, OUTWAITED))
                        self._run.retry(replica.name, TOO_STALE, tag=tag)
                        request = fresh
                    rollout = await self._attempt(replica, request, suspect, pieces)
                    if rollout.finish_reason == INTERRUPTED and not rollout.error:
                        # The same seed would draw the same noise again.
                        sampled = rollout.tokens
                        seed = derive_seed(fresh.seed, sampled) if sampled else fresh.seed
                        begun = rollout._replace(images=fresh.begun.images)
                        request = replace(fresh, begun=begun, seed=seed)
                        continue
                    left -= suspect.crashes == known
                    may_repeat = left and not (pieces and pieces.has_begun)
                    if not (replica and rollout.error in RETRIED and may_repeat):
                        return record(rollout)  # before the slot is freed: in its version's step
                    if not suspect.is_guilty:
                        self._run.retry(replica.name, str(rollout.error), tag=tag)
            return record(_failed(prompt, ErrorKind.CRASHED_ENGINE, CRASHES))

    async def score(self, sequence: Packed, pools: Pools, index: int) -> bytes:
        if len(sequence.prompt_ids) == WIDTH:
            return b""
        left = ATTEMPTS
        with self._suspects.following(sequence) as suspect:
            while left and not suspect.is_guilty:
                known = suspect.crashes
                async with self._admit(pools, suspect) as replica:
                    if replica is None:
                        raise FleetError(self._replicas.why_none_serves())
                    if replica.version is not None and suspect.crashes == known:
                        with suppress(ReplicaLost):
                            score = partial(replica.engine.score, sequence)
                            scores, sound = await self._call(replica, suspect, "scoring", score)
                            if sound:
                                return scores
                left -= suspect.crashes == known
        if left:
            raise FleetError(f"sequence {index} cannot be scored: {CRASHES}")
        raise FleetError(f"{ATTEMPTS} replicas were lost while scoring. {self._replicas.reasons()}")

    def _admit(
        self, pools: Pools, suspect: Suspect, prefixes: Sequence[int] = (), begun: bool = False
    ) -> AbstractAsyncContextManager[Replica | None]:
        crashed, alone = suspect.crashes > 0, suspect.company
        return self._router.admit(pools, prefixes, first=begun, together=crashed, alone=alone)

    def _is_too_stale(self, request: Request, replica: Replica) -> bool:
        """If it waited for a slot through further publishes."""
        oldest = request.begun.weight_versions[:1]
        return bool(oldest) and (replica.version or 0) - oldest[0][0] > self._config.max_staleness

    async def _attempt(
        self, replica: Replica | None, request: Request, suspect: Suspect, pieces: Pieces | None
    ) -> Packed:
        prompt = request.begun.prompt_ids
        if replica is None:
            return _failed(prompt, ErrorKind.REPLICA_LOST, self._replicas.why_none_serves())
        version, rollout, sound = replica.version, None, False
        if version is not None:  # or it left service between its admission and now
            with suppress(ReplicaLost):
                generate = partial(replica.engine.generate, request)
                if pieces:
                    generate = partial(replica.engine.stream, request, pieces.send)
                rollout, sound = await self._call(replica, suspect, "generating", generate)
        if version is None or rollout is None:
            rollout = _failed(prompt, ErrorKind.REPLICA_LOST, replica.reason)
        elif sound:
            rollout = self._inspect(replica, version, request.begun, rollout)
        elif rollout.error is not ErrorKind.NON_FINITE:  # which no retry may hide
            rollout = _failed(prompt, ErrorKind.REPLICA_LOST, replica.reason)
        return rollout._replace(prompt_ids=prompt, replica=replica.name)

    async def _call(
        self, replica: Replica, suspect: Suspect, doing: str, call: Callable[[], Awaitable[T]]
    ) -> tuple[T, bool]:
        """The result, and whether the replica held its version throughout."""
        epoch, version, restarts = replica.epoch, replica.version or 0, replica.health.restarts
        known = suspect.crashes
        replica.suspects += bool(known)
        try:
            result = await self._replicas.call(replica, doing, self._deadline, call)
        except ReplicaLost:
            if replica.health.restarts > restarts or replica.state is ReplicaState.FAILED:
                self._suspects.crashed(suspect, known, replica)
            raise
        except WeightsDamaged as damage:
            # Taking it out cancels the others that shared the check. A non-finite one must arrive.
            await asyncio.sleep(SHARED_CHECK_SECONDS)
            if replica.epoch == epoch:
                self._guards.damaged(replica, version, str(damage))
            return damage.result, replica.epoch == epoch and not self._guards.enforced
        finally:
            replica.suspects -= bool(known)
        return result, replica.epoch == epoch

    def _inspect(self, replica: Replica, version: int, begun: Packed, rollout: Packed) -> Packed:
        replica.rollouts += 1
        if rollout.error is ErrorKind.NON_FINITE:
            self._count_non_finite(replica, version, begun)
        if rollout.error and not rollout.tokens:  # not even those that it began with
            return rollout
        added = Counter[int]()
        for label, count in rollout.weight_versions:
            added[label] += count
        for label, count in begun.weight_versions:
            added[label] -= count
        labels = sorted(label for label, count in added.items() if count)
        if added[version] == rollout.tokens - begun.tokens and labels in ([], [version]):
            return rollout
        reason = f"the engine labelled tokens {labels} while version {version} was in service"
        self._replicas.report(replica, Event.SUSPECT, reason)
        if rollout.error is not None:
            return rollout
        return rollout._replace(error=ErrorKind.WRONG_VERSION, error_detail=reason)

    def _count_non_finite(self, replica: Replica, version: int, begun: Packed) -> None:
        """Reload a replica that has too many. If its peers have them too, the weights are why."""
        replica.non_finite += 1
        replica.failing_prompts.add(hash((begun.prompt_ids, begun.images)))
        limit = self._config.recovery.max_non_finite
        if not self._guards.enforced or replica.non_finite <= limit:
            return
        peers = [r for r in self._replicas.staying() if r.pool == replica.pool and r is not replica]
        peers_rate = sum(r.non_finite for r in peers) / max(1, sum(r.rollouts for r in peers))
        # What outlasts a reload may well be a prompt's doing, whose samples all go to one replica.
        unproven = not peers or len(replica.failing_prompts) <= limit
        excused = unproven and self._reloaded_for.get(replica) == version
        stands_out = replica.non_finite > 2 * peers_rate * replica.rollouts
        if replica.state is ReplicaState.SERVING and stands_out and not excused:
            self._reloaded_for[replica] = version
            detail = f"{replica.non_finite} of its {replica.rollouts} rollouts were not finite"
            self._guards.fail(replica, version, "rollouts", detail)


def derive_seed(*parts: int) -> int:
    """Non-negative and within int64, as vLLM needs."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, parts)).encode()) >> 1


def _failed(prompt_ids: bytes, kind: ErrorKind, detail: str | None) -> Packed:
    return Packed(prompt_ids, error=kind, error_detail=detail)
