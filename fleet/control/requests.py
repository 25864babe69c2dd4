"""Serves each request from a verified replica, and accounts for every attempt."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import xxhash

from fleet.control.health import Event
from fleet.control.member import Member
from fleet.control.prefixes import prefix_keys
from fleet.control.roster import ReplicaLost
from fleet.control.router import Pools, Router
from fleet.control.trial import Court
from fleet.engine.protocol import INTERRUPTED, Request
from fleet.errors import FleetError, suggest
from fleet.runs.writer import RunWriter
from fleet.types import ErrorKind, Rollout, Sampling

# A replica times its own requests out. One that cannot even do that is frozen.
GRACE_SECONDS = 30.0
# Capped, since it may be the request that kills its replicas.
ATTEMPTS = 3
RETRIED = {ErrorKind.REPLICA_LOST, ErrorKind.WRONG_VERSION}
TOO_STALE = "too_stale"


class Requests:
    def __init__(self, court: Court, router: Router, run: RunWriter) -> None:
        self._config, self._roster, self._guards = court.config, court.roster, court.guards
        self._router, self._run = router, run
        self._queueing = asyncio.Lock()  # so that calls are served in the order they came

    @asynccontextmanager
    async def samples(
        self, prompts: Sequence[list[int] | Rollout], sampling: Sampling, pool: str | None, tag: str
    ) -> AsyncIterator[list[asyncio.Task[Rollout]]]:
        """Leaving frees those that are unfinished.

        A prompt that could not be encoded arrives as its failed rollout, to be counted.
        """
        pools, limit = self._choose(pool)
        call = self._run.next_call()
        root = (self._config.seed, call) if sampling.seed is None else (int(sampling.seed),)

        async def sample(begun: Rollout, prefixes: list[int], prompt: int, index: int) -> Rollout:
            seed = derive_seed(*root, prompt, index)
            record = partial(
                self._run.add,
                tag=tag,
                call=call,
                prompt_index=prompt,
                sample_index=index,
                seed=seed,
            )
            if begun.error:
                return record(begun)
            request = Request(begun, sampling, seed, self._config.timeouts.rollout)
            return await self._serve(request, pools, prefixes, tag, record)

        tasks: list[asyncio.Task[Rollout]] = []
        room = sum(m.info.capacity for m in self._roster if m.info and m.pool in pools)
        try:
            async with self._queueing:
                for index, prompt in enumerate(prompts):
                    begun = prompt if isinstance(prompt, Rollout) else _begin(prompt, limit)
                    keys = [] if begun.error else prefix_keys(begun.prompt_ids)
                    tasks += [
                        asyncio.create_task(sample(begun, keys, index, j))
                        for j in range(sampling.n)
                    ]
                    if len(tasks) % room < sampling.n:  # the replicas need not wait for the rest
                        await asyncio.sleep(0)
            yield tasks
        finally:
            for task in tasks:
                task.cancel()

    async def score(self, sequences: Sequence[list[int]], pool: str | None) -> list[list[float]]:
        pools, limit = self._choose(pool)
        for index, sequence in enumerate(sequences):
            if len(sequence) > limit:
                raise ValueError(f"sequence {index} is longer than max_model_len={limit:,}")
        return await asyncio.gather(*(self._score(sequence, pools) for sequence in sequences))

    def _choose(self, pool: str | None) -> tuple[Pools, int]:
        """The pools that may answer, and the longest sequence that all of them take."""
        known = self._config.pools
        if pool is None and len({settings.profile for settings in known.values()}) > 1:
            raise ValueError(f"the pools differ in profile, so pass pool= one of {list(known)}")
        pools = frozenset(known if pool is None else [known_pool(pool, known)])
        if not self._roster.may_serve(pools):
            raise FleetError(self._nobody())
        return pools, min(m.info.max_model_len for m in self._roster if m.info and m.pool in pools)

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
            async with self._router.admit(pools, prefixes, first=request is not fresh) as member:
                if member and self._is_too_stale(request, member):
                    self._run.retry(member.name, TOO_STALE, tag=tag)
                    request = fresh
                rollout = await self._attempt(member, request)
                if rollout.finish_reason == INTERRUPTED and not rollout.error:
                    # The same seed would draw the same noise again.
                    sampled = len(rollout.token_ids)
                    seed = derive_seed(fresh.seed, sampled) if sampled else fresh.seed
                    request = replace(fresh, begun=rollout, seed=seed)
                elif member and rollout.error in RETRIED and (left := left - 1):
                    self._run.retry(member.name, str(rollout.error), tag=tag)
                else:
                    return record(rollout)  # before the slot is freed: in its version's step

    def _is_too_stale(self, request: Request, member: Member) -> bool:
        """If it waited for a slot through further publishes."""
        oldest = request.begun.weight_versions[:1]
        return bool(oldest) and (member.version or 0) - oldest[0] > self._config.max_staleness

    async def _attempt(self, member: Member | None, request: Request) -> Rollout:
        prompt = request.begun.prompt_ids
        if member is None:
            return _failed(prompt, ErrorKind.REPLICA_LOST, self._nobody())
        version, term, rollout = member.version, member.term, None
        if version is not None:  # or it left service between its admission and now
            with suppress(ReplicaLost):
                rollout = await self._roster.call(
                    member, "generating", self._deadline, partial(member.replica.generate, request)
                )
        if version is None or rollout is None:
            rollout = _failed(prompt, ErrorKind.REPLICA_LOST, member.reason)
        elif member.term == term:
            rollout = self._inspect(member, version, request.begun, rollout)
        elif rollout.error is not ErrorKind.NON_FINITE:  # which no retry may hide
            rollout = _failed(prompt, ErrorKind.REPLICA_LOST, member.reason)
        return replace(rollout, replica=member.name)

    def _inspect(self, member: Member, version: int, begun: Rollout, rollout: Rollout) -> Rollout:
        self._guards.count(member, version, rollout)
        earlier = len(begun.token_ids)
        if (new := rollout.weight_versions[earlier:]) == [version] * len(
            rollout.token_ids[earlier:]
        ):
            return rollout
        labels = sorted(set(new))
        reason = f"the engine labelled tokens {labels} while version {version} was in service"
        self._roster.report(member, Event.SUSPECT, reason)
        if rollout.error is not None:
            return rollout
        return replace(rollout, error=ErrorKind.WRONG_VERSION, error_detail=reason)

    async def _score(self, sequence: list[int], pools: Pools) -> list[float]:
        if len(sequence) == 1:
            return []
        for _ in range(ATTEMPTS):
            async with self._router.admit(pools) as member:
                if member is None:
                    raise FleetError(self._nobody())
                term, score = member.term, partial(member.replica.score, sequence)
                with suppress(ReplicaLost):
                    if member.version is not None:
                        scores = await self._roster.call(member, "scoring", self._deadline, score)
                        if member.term == term:
                            return scores
        raise FleetError(f"{ATTEMPTS} replicas were lost while scoring. {self._roster.reasons()}")

    @property
    def _deadline(self) -> float:
        return self._config.timeouts.rollout + GRACE_SECONDS

    def _nobody(self) -> str:
        return self._roster.halted or f"no replica is in service. {self._roster.reasons()}"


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
