"""Serves requests from the replicas and accounts for every result. It knows nothing of Ray."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import xxhash

from fleet.config import Config
from fleet.control.publisher import Publisher
from fleet.control.roster import Member, Roster, explain
from fleet.control.router import Pools, Router
from fleet.engine.protocol import Request
from fleet.errors import FleetError, RequestRefused, suggest
from fleet.rollout import Batch, ErrorKind, Rollout, Sampling
from fleet.runs.writer import RunWriter
from fleet.status import Status

# A replica times its own requests out. One that cannot even do that is frozen.
GRACE_SECONDS = 30.0


class Coordinator:
    def __init__(self, config: Config, members: list[Member], run: RunWriter) -> None:
        self._config = config
        self._run = run
        self._roster = Roster(members, run.event, enforce=config.guards == "enforce")
        self._router = Router(self._roster)
        self._calls = itertools.count()
        self.publisher = Publisher(self._roster, self._router, run, config.timeouts)

    async def start(self) -> None:
        """Start every replica at once. The first failure ends the wait."""
        await asyncio.gather(*map(self._start, self._roster))

    async def generate(
        self, prompts: Sequence[list[int] | Rollout], sampling: Sampling, pool: str | None, tag: str
    ) -> Batch:
        """A prompt that could not be encoded arrives as its failed rollout, to be counted."""
        pools = self._choose(pool)
        limit = self._max_model_len(pools)
        call = next(self._calls)
        root = (self._config.seed, call) if sampling.seed is None else (int(sampling.seed),)

        async def sample(prompt: list[int] | Rollout, prompt_index: int, index: int) -> Rollout:
            seed = derive_seed(*root, prompt_index, index)
            origin = {
                "call": call,
                "prompt_index": prompt_index,
                "sample_index": index,
                "seed": seed,
            }
            if isinstance(prompt, Rollout):
                return self._record(prompt, tag, origin)
            if len(prompt) >= limit:
                detail = f"{len(prompt):,} tokens leave no room within max_model_len={limit:,}"
                return self._record(_failed(prompt, ErrorKind.PROMPT_TOO_LONG, detail), tag, origin)
            request = Request(prompt, sampling, seed, self._config.timeouts.rollout)
            async with self._router.admit(pools) as member:
                # Recorded before the slot is freed, so that it counts in its version's step.
                return self._record(await self._attempt(member, request), tag, origin)

        samples = (sample(p, i, j) for i, p in enumerate(prompts) for j in range(sampling.n))
        return Batch(rollouts=await asyncio.gather(*samples))

    async def score(self, sequences: Sequence[list[int]], pool: str | None) -> list[list[float]]:
        pools = self._choose(pool)
        limit = self._max_model_len(pools)
        for index, sequence in enumerate(sequences):
            if len(sequence) > limit:
                raise ValueError(f"sequence {index} is longer than max_model_len={limit:,}")
        return await asyncio.gather(*(self._score(sequence, pools) for sequence in sequences))

    def log(self, metrics: Mapping[str, float]) -> None:
        self._run.log(metrics)

    def status(self) -> Status:
        replicas = [member.status for member in self._roster]
        return Status(version=self.publisher.version, step=self._run.step, replicas=replicas)

    async def close(self) -> None:
        stopping = asyncio.create_task(self._roster.stop_all())
        try:
            self._run.close(self.publisher.version)  # first: `ray job stop` allows 3 s
        finally:
            await stopping

    async def _start(self, member: Member) -> None:
        deadline = self._config.timeouts.start
        try:
            info = await asyncio.wait_for(member.replica.start(), deadline)
        except Exception as error:
            self._roster.fail(member, reason := explain(error, "starting", deadline))
            log = self._run.log_of(member.name)
            raise FleetError(f"{member.name}: {reason}. Its log is {log}") from error
        member.max_model_len = info.max_model_len
        self._roster.update(member, pid=info.pid, node=info.address)
        self._run.event("replica_started", replica=member.name, pid=info.pid, node=info.address)
        self._roster.admit(member, 0, info.findings)
        if member.failed:
            raise FleetError(self._roster.failures())

    def _choose(self, pool: str | None) -> Pools:
        known = self._config.pools
        if pool is None and len({settings.profile for settings in known.values()}) > 1:
            raise ValueError(f"the pools differ in profile, so pass pool= one of {list(known)}")
        if pool is not None and pool not in known:
            raise ValueError(f"no pool is named {pool!r}.{suggest(str(pool), known)}")
        pools = frozenset(known if pool is None else [pool])
        if not any(member.status.pool in pools for member in self._roster.alive()):
            raise FleetError(f"no replica is in service. {self._roster.failures()}")
        return pools

    def _max_model_len(self, pools: Pools) -> int:
        return min(m.max_model_len for m in self._roster if m.status.pool in pools)

    async def _attempt(self, member: Member | None, request: Request) -> Rollout:
        prompt = request.prompt_ids
        if member is None:
            return _failed(prompt, ErrorKind.REPLICA_LOST, "no replica is in service")
        version, deadline = self.publisher.version, request.timeout + GRACE_SECONDS
        try:
            async with asyncio.timeout(deadline):
                rollout = await member.replica.generate(request)
        except Exception as error:
            self._roster.fail(member, reason := explain(error, "generating", deadline))
            kind = ErrorKind.TIMEOUT if isinstance(error, TimeoutError) else ErrorKind.REPLICA_LOST
            rollout = _failed(prompt, kind, reason)
        if rollout.weight_versions != [version] * len(rollout.token_ids):
            labels = sorted(set(rollout.weight_versions))
            reason = f"the engine labelled tokens {labels} while version {version} was in service"
            self._roster.fail(member, reason)
            if rollout.error is None:
                rollout = replace(rollout, error=ErrorKind.WRONG_VERSION, error_detail=reason)
        return replace(rollout, replica=member.name)

    async def _score(self, sequence: list[int], pools: Pools) -> list[float]:
        if len(sequence) == 1:
            return []
        deadline = self._config.timeouts.rollout + GRACE_SECONDS
        async with self._router.admit(pools) as member:
            if member is None:
                raise FleetError(f"no replica is in service. {self._roster.failures()}")
            try:
                return await asyncio.wait_for(member.replica.score(sequence), deadline)
            except RequestRefused:
                raise
            except Exception as error:
                self._roster.fail(member, reason := explain(error, "scoring", deadline))
                raise FleetError(f"{member.name}: {reason}") from error

    def _record(self, rollout: Rollout, tag: str, origin: dict[str, int]) -> Rollout:
        self._run.add(rollout, tag=tag, **origin)
        return rollout


def derive_seed(*parts: int) -> int:
    """Non-negative and within int64, as vLLM needs."""
    return xxhash.xxh3_64_intdigest(",".join(map(str, parts)).encode()) >> 1


def _failed(prompt_ids: list[int], kind: ErrorKind, detail: str) -> Rollout:
    return Rollout(prompt_ids=prompt_ids, error=kind, error_detail=detail)
