"""A request's life: its attempts on verified replicas, continuing after a reload, and counting."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import xxhash

from fleet.control.health import Event
from fleet.control.replicas import Replica, ReplicaLost, ReplicaSet
from fleet.control.router import Pools, Router, prefix_keys
from fleet.control.verify import Guards
from fleet.control.versions import Versions
from fleet.engine.protocol import INTERRUPTED, Request, WeightsDamaged
from fleet.errors import FleetError, suggest
from fleet.types import Batch, ErrorKind, ReplicaState, Rollout, Sampling

# A replica times its own requests out. One that cannot even do that is frozen.
GRACE_SECONDS = 30.0
# Capped, since it may be the request that kills its replicas.
ATTEMPTS = 3
SHARED_CHECK_SECONDS = 0.25
RETRIED = {ErrorKind.REPLICA_LOST, ErrorKind.WRONG_VERSION}
TOO_STALE = "too_stale"

T = TypeVar("T")
Prompts = Sequence[list[int] | Rollout]
"""A prompt that could not be encoded arrives as its failed rollout, to be counted."""


class Requests:
    def __init__(self, replicas: ReplicaSet, router: Router, versions: Versions, guards: Guards):
        self._config, self._run, self._replicas = replicas.config, replicas.run, replicas
        self._router, self._versions, self._guards = router, versions, guards
        self._deadline = self._config.timeouts.rollout + GRACE_SECONDS
        self._queueing = asyncio.Lock()  # so that calls are served in the order they came
        self._reloaded_for: dict[Replica, int] = {}
        """The version under which each was last reloaded for its non-finite rollouts."""

    async def generate(
        self, prompts: Prompts, sampling: Sampling, pool: str | None, tag: str
    ) -> Batch:
        async with self._samples(prompts, sampling, pool, tag) as samples:
            return Batch(rollouts=await asyncio.gather(*samples))

    async def stream(
        self, prompts: Prompts, sampling: Sampling, pool: str | None, tag: str
    ) -> AsyncGenerator[list[tuple[int, Rollout]]]:
        """What has finished since the last time, with each one's place in the batch."""
        finished: asyncio.Queue[asyncio.Task[Rollout]] = asyncio.Queue()
        async with self._samples(prompts, sampling, pool, tag) as samples:
            places = {sample: place for place, sample in enumerate(samples)}
            for sample in samples:
                sample.add_done_callback(finished.put_nowait)
            while places:
                ready = [await finished.get()]
                ready += (finished.get_nowait() for _ in range(finished.qsize()))
                yield [(places.pop(sample), sample.result()) for sample in ready]

    async def score(self, sequences: Sequence[list[int]], pool: str | None) -> list[list[float]]:
        pools, limit = self._choose(pool)
        for index, sequence in enumerate(sequences):
            if len(sequence) > limit:
                raise ValueError(f"sequence {index} is longer than max_model_len={limit:,}")
        return await asyncio.gather(*(self._score(sequence, pools) for sequence in sequences))

    @asynccontextmanager
    async def _samples(
        self, prompts: Prompts, sampling: Sampling, pool: str | None, tag: str
    ) -> AsyncIterator[list[asyncio.Task[Rollout]]]:
        """A task for each sample. Leaving frees those that are unfinished."""
        pools, limit = self._choose(pool)
        call = self._run.next_call()
        root = (self._config.seed, call) if sampling.seed is None else (int(sampling.seed),)

        async def sample(begun: Rollout, prefixes: list[int], prompt: int, index: int) -> Rollout:
            seed = derive_seed(*root, prompt, index)
            origin = {"call": call, "prompt_index": prompt, "sample_index": index, "seed": seed}
            record = partial(self._run.add, tag=tag, **origin)
            if begun.error:
                return record(begun)
            request = Request(begun, sampling, seed, self._config.timeouts.rollout)
            return await self._serve(request, pools, prefixes, tag, record)

        tasks: list[asyncio.Task[Rollout]] = []
        room = sum(replica.capacity for replica in self._replicas if replica.pool in pools)
        try:
            async with self._queueing:
                for index, prompt in enumerate(prompts):
                    begun = prompt if isinstance(prompt, Rollout) else _begin(prompt, limit)
                    keys = [] if begun.error else prefix_keys(begun.prompt_ids)
                    samples = (sample(begun, keys, index, j) for j in range(sampling.n))
                    tasks += map(asyncio.create_task, samples)
                    if len(tasks) % room < sampling.n:  # the replicas need not wait for the rest
                        await asyncio.sleep(0)
            yield tasks
        finally:
            for task in tasks:
                task.cancel()

    def _choose(self, pool: str | None) -> tuple[Pools, int]:
        """The pools that may answer, and the longest sequence that all of them take."""
        self._run.check()
        self._replicas.check()
        if not self._versions.current.is_loadable:
            raise FleetError("a resumed run has no weights yet: publish your checkpoint first")
        known = self._config.pools
        if pool is None and len({settings.profile for settings in known.values()}) > 1:
            raise ValueError(f"the pools differ in profile, so pass pool= one of {list(known)}")
        pools = frozenset(known if pool is None else [known_pool(pool, known)])
        if not self._replicas.may_serve(pools):
            raise FleetError(self._why_none_serves())
        started = (r.info for r in self._replicas if r.info and r.pool in pools)
        return pools, min(info.max_model_len for info in started)

    async def _serve(
        self,
        fresh: Request,
        pools: Pools,
        prefixes: list[int],
        tag: str,
        record: Callable[[Rollout], Rollout],
    ) -> Rollout:
        """Each attempt is on one replica and one version. One that a reload interrupts goes on."""
        request, left = fresh, ATTEMPTS
        while True:
            async with self._router.admit(pools, prefixes, first=request is not fresh) as replica:
                if replica and self._is_too_stale(request, replica):
                    self._run.retry(replica.name, TOO_STALE, tag=tag)
                    request = fresh
                rollout = await self._attempt(replica, request)
                if rollout.finish_reason == INTERRUPTED and not rollout.error:
                    # The same seed would draw the same noise again.
                    sampled = len(rollout.token_ids)
                    seed = derive_seed(fresh.seed, sampled) if sampled else fresh.seed
                    request = replace(fresh, begun=rollout, seed=seed)
                elif replica and rollout.error in RETRIED and (left := left - 1):
                    self._run.retry(replica.name, str(rollout.error), tag=tag)
                else:
                    return record(rollout)  # before the slot is freed: in its version's step

    def _is_too_stale(self, request: Request, replica: Replica) -> bool:
        """If it waited for a slot through further publishes."""
        oldest = request.begun.weight_versions[:1]
        return bool(oldest) and (replica.version or 0) - oldest[0] > self._config.max_staleness

    async def _attempt(self, replica: Replica | None, request: Request) -> Rollout:
        prompt = request.begun.prompt_ids
        if replica is None:
            return _failed(prompt, ErrorKind.REPLICA_LOST, self._why_none_serves())
        version, rollout, sound = replica.version, None, False
        if version is not None:  # or it left service between its admission and now
            with suppress(ReplicaLost):
                generate = partial(replica.engine.generate, request)
                rollout, sound = await self._call(replica, version, "generating", generate)
        if version is None or rollout is None:
            rollout = _failed(prompt, ErrorKind.REPLICA_LOST, replica.reason)
        elif sound:
            rollout = self._inspect(replica, version, request.begun, rollout)
        elif rollout.error is not ErrorKind.NON_FINITE:  # which no retry may hide
            rollout = _failed(prompt, ErrorKind.REPLICA_LOST, replica.reason)
        return replace(rollout, replica=replica.name)

    async def _call(
        self, replica: Replica, version: int, doing: str, call: Callable[[], Awaitable[T]]
    ) -> tuple[T, bool]:
        """The result, and whether the replica held that version throughout."""
        epoch = replica.epoch
        try:
            result = await self._replicas.call(replica, doing, self._deadline, call)
        except WeightsDamaged as damage:
            # Taking it out cancels the others that shared the check. A non-finite one must arrive.
            await asyncio.sleep(SHARED_CHECK_SECONDS)
            if replica.epoch == epoch:
                self._guards.damaged(replica, version, str(damage))
            return damage.result, replica.epoch == epoch and not self._guards.enforced
        return result, replica.epoch == epoch

    def _inspect(self, replica: Replica, version: int, begun: Rollout, rollout: Rollout) -> Rollout:
        self._count_non_finite(replica, version, rollout)
        earlier = len(begun.token_ids)
        new = rollout.weight_versions[earlier:]
        if new == [version] * len(rollout.token_ids[earlier:]):
            return rollout
        labels = sorted(set(new))
        reason = f"the engine labelled tokens {labels} while version {version} was in service"
        self._replicas.report(replica, Event.SUSPECT, reason)
        if rollout.error is not None:
            return rollout
        return replace(rollout, error=ErrorKind.WRONG_VERSION, error_detail=reason)

    def _count_non_finite(self, replica: Replica, version: int, rollout: Rollout) -> None:
        """Reload a replica that has too many. If its peers have them too, the weights are why."""
        replica.rollouts += 1
        if rollout.error is not ErrorKind.NON_FINITE:
            return
        replica.non_finite += 1
        replica.failing_prompts.add(hash(tuple(rollout.prompt_ids)))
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

    async def _score(self, sequence: list[int], pools: Pools) -> list[float]:
        if len(sequence) == 1:
            return []
        for _ in range(ATTEMPTS):
            async with self._router.admit(pools) as replica:
                if replica is None:
                    raise FleetError(self._why_none_serves())
                score = partial(replica.engine.score, sequence)
                if replica.version is None:
                    continue
                with suppress(ReplicaLost):
                    scores, sound = await self._call(replica, replica.version, "scoring", score)
                    if sound:
                        return scores
        raise FleetError(f"{ATTEMPTS} replicas were lost while scoring. {self._replicas.reasons()}")

    def _why_none_serves(self) -> str:
        return self._replicas.halted or f"no replica is in service. {self._replicas.reasons()}"


def known_pool(pool: str, known: Collection[str]) -> str:
    if pool not in known:
        raise ValueError(f"no pool is named {pool!r}.{suggest(str(pool), known)}")
    return pool


def derive_seed(*parts: int) -> int:
    """Non-negative and within int64, as vLLM needs."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, parts)).encode()) >> 1


def _begin(prompt_ids: list[int], limit: int) -> Rollout:
    if len(prompt_ids) < limit:
        return Rollout(prompt_ids=prompt_ids)
    detail = f"{len(prompt_ids):,} tokens leave no room within max_model_len={limit:,}"
    return _failed(prompt_ids, ErrorKind.PROMPT_TOO_LONG, detail)


def _failed(prompt_ids: list[int], kind: ErrorKind, detail: str | None) -> Rollout:
    return Rollout(prompt_ids=prompt_ids, error=kind, error_detail=detail)
