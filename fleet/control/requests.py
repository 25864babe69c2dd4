"""Serves each request from a verified replica, and accounts for every attempt."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import xxhash

from fleet.control.health import Event
from fleet.control.member import Member
from fleet.control.roster import ReplicaLost
from fleet.control.router import Pools, Router
from fleet.control.trial import Court
from fleet.engine.protocol import Request
from fleet.errors import FleetError, suggest
from fleet.rollout import Batch, ErrorKind, Rollout, Sampling
from fleet.runs.writer import RunWriter

# A replica times its own requests out. One that cannot even do that is frozen.
GRACE_SECONDS = 30.0
# Capped, since it may be the request that kills its replicas.
ATTEMPTS = 3
RETRIED = {ErrorKind.REPLICA_LOST, ErrorKind.WRONG_VERSION}


class Requests:
    def __init__(self, court: Court, router: Router, run: RunWriter) -> None:
        self._config, self._roster, self._guards = court.config, court.roster, court.guards
        self._router, self._run = router, run

    async def generate(
        self, prompts: Sequence[list[int] | Rollout], sampling: Sampling, pool: str | None, tag: str
    ) -> Batch:
        """A prompt that could not be encoded arrives as its failed rollout, to be counted."""
        pools, limit = self._choose(pool)
        call = self._run.next_call()
        root = (self._config.seed, call) if sampling.seed is None else (int(sampling.seed),)

        async def sample(prompt: list[int] | Rollout, prompt_index: int, index: int) -> Rollout:
            seed = derive_seed(*root, prompt_index, index)
            record = partial(
                self._run.add,
                tag=tag,
                call=call,
                prompt_index=prompt_index,
                sample_index=index,
                seed=seed,
            )
            if isinstance(prompt, Rollout):
                return record(prompt)
            if len(prompt) >= limit:
                detail = f"{len(prompt):,} tokens leave no room within max_model_len={limit:,}"
                return record(_failed(prompt, ErrorKind.PROMPT_TOO_LONG, detail))
            request = Request(prompt, sampling, seed, self._config.timeouts.rollout)
            left = ATTEMPTS
            while True:
                async with self._router.admit(pools) as member:
                    rollout, left = await self._attempt(member, request), left - 1
                    if not (member and left and rollout.error in RETRIED):
                        return record(rollout)  # before the slot is freed: in its version's step
                    self._run.retry(rollout, tag=tag)

        samples = (sample(p, i, j) for i, p in enumerate(prompts) for j in range(sampling.n))
        return Batch(rollouts=await asyncio.gather(*samples))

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
        if pool is not None and pool not in known:
            raise ValueError(f"no pool is named {pool!r}.{suggest(str(pool), known)}")
        pools = frozenset(known if pool is None else [pool])
        members = [member for member in self._roster if member.pool in pools]
        if not any(member.health.may_serve for member in members):
            raise FleetError(self._nobody())
        return pools, min(member.info.max_model_len for member in members if member.info)

    async def _attempt(self, member: Member | None, request: Request) -> Rollout:
        prompt = request.prompt_ids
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
            rollout = self._inspect(member, version, rollout)
        elif rollout.error is not ErrorKind.NON_FINITE:  # which no retry may hide
            rollout = _failed(prompt, ErrorKind.REPLICA_LOST, member.reason)
        return replace(rollout, replica=member.name)

    def _inspect(self, member: Member, version: int, rollout: Rollout) -> Rollout:
        self._guards.count(member, version, rollout)
        if rollout.weight_versions == [version] * len(rollout.token_ids):
            return rollout
        labels = sorted(set(rollout.weight_versions))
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


def derive_seed(*parts: int) -> int:
    """Non-negative and within int64, as vLLM needs."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, parts)).encode()) >> 1


def _failed(prompt_ids: list[int], kind: ErrorKind, detail: str | None) -> Rollout:
    return Rollout(prompt_ids=prompt_ids, error=kind, error_detail=detail)
