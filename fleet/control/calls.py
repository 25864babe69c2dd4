"""A call of `generate` or `score`: its samples, their seeds, and the pace at which they begin."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from fleet.control.replicas import ReplicaSet
from fleet.control.requests import Pieces, Requests, derive_seed
from fleet.control.router import Pools, Router, prefix_keys
from fleet.control.turns import Turns
from fleet.control.versions import Versions
from fleet.engine.protocol import Request
from fleet.errors import FleetError, suggest
from fleet.packed import WIDTH, Packed
from fleet.types import ErrorKind, Sampling

BEGUN_PER_SLOT = 2  # a call's further samples wait without a task
AT_ONCE = 32  # samples that begin before the loop does anything else
CHUNK_BYTES = 4 << 20  # of rollouts that go to the client together, pickled on the loop

Finished = list[tuple[int, Packed]]
"""Each rollout's place in its call, and the rollout without its prompt."""


class Call(NamedTuple):
    """A whole call, or the next prompts of a large stream."""

    prompts: Sequence[Packed]
    """One that could not be encoded has its error, to be counted."""
    sampling: Sampling
    pool: str | None
    tag: str
    number: int | None = None
    """From `open`, for a stream."""
    first: int = 0
    """The index of the first of these prompts."""
    labels: Sequence[str] = ()
    """One for each of them, if there are any."""
    in_pieces: bool = False


class Calls:
    def __init__(
        self, replicas: ReplicaSet, router: Router, versions: Versions, turns: Turns, of: Requests
    ) -> None:
        self._config, self._run, self._replicas = replicas.config, replicas.run, replicas
        self._router, self._versions, self._turns, self._requests = router, versions, turns, of
        self._queueing = defaultdict[Pools, asyncio.Lock](asyncio.Lock)
        """So that calls are served in the order they came."""
        self._written = 0
        """How many calls the run directory is known to have counted."""

    async def open(self, pool: str | None) -> tuple[int, int]:
        """A number for a stream, and how many of its requests the replicas take at once."""
        pools, _, slots = self._choose(pool)
        number = self._run.next_call()
        async with self._queueing[pools]:
            await self._until_written(number)
        return number, slots

    async def generate(self, call: Call) -> AsyncGenerator[Finished]:
        """What has finished since the last time. Closing it frees the rest."""
        pools, limit, slots = self._choose(call.pool)
        left, room = len(call.prompts) * call.sampling.n, asyncio.Semaphore(BEGUN_PER_SLOT * slots)
        places: dict[asyncio.Task[Any], int | None] = {}
        ended: asyncio.Queue[asyncio.Task[Any] | tuple[int, Packed]] = asyncio.Queue()

        def start(work: Coroutine[Any, Any, Any], place: int | None) -> None:
            places[task := asyncio.create_task(work)] = place
            task.add_done_callback(lambda _: room.release())
            task.add_done_callback(ended.put_nowait)

        async def begin_all(count: int) -> None:
            number = self._run.next_call() if call.number is None else call.number
            async with self._queueing[pools]:
                await self._until_written(number)
                samples = self._samples(call, number, pools, limit, ended.put_nowait)
                try:
                    for index in range(count):
                        await room.acquire()
                        start(next(samples), call.first * call.sampling.n + index)
                        if index % AT_ONCE == AT_ONCE - 1:
                            self._router.coming[pools] = count - index - 1
                            await self._let_the_disk_keep_up()
                finally:
                    self._router.coming[pools] = 0

        async def next_one() -> tuple[int | None, Packed]:
            item = await ended.get()
            return (places.pop(item), item.result()) if isinstance(item, asyncio.Task) else item

        with self._turns.serving():
            start(begin_all(left), None)
            try:
                while places:
                    chunk, nbytes = Finished(), 0
                    while places and nbytes < CHUNK_BYTES and not (chunk and ended.empty()):
                        place, rollout = await next_one()
                        if place is not None:
                            chunk.append((place, rollout._replace(prompt_ids=b"", images=())))
                            nbytes += rollout.nbytes
                        if ended.empty():  # more may end in the next turn, and a chunk costs much
                            await asyncio.sleep(0)
                    await self._let_the_disk_keep_up()
                    if chunk:
                        yield chunk
            finally:
                _cancel(places)

    async def score(self, sequences: Sequence[Packed], pool: str | None) -> tuple[int, list[bytes]]:
        """The version that scored them all, and their logprobs."""
        with self._turns.serving():
            if pool in self._config.frozen_pools:  # so that a teacher holds up no publish
                return self._versions.frozen.number, await self._score(sequences, pool)
            async with self._versions.held() as version:
                return version, await self._score(sequences, pool)

    async def _score(self, sequences: Sequence[Packed], pool: str | None) -> list[bytes]:
        pools, limit, slots = self._choose(pool)
        for index, sequence in enumerate(sequences):
            if len(sequence.prompt_ids) > WIDTH * limit:
                raise ValueError(f"sequence {index} is longer than max_model_len={limit:,}")
        scores, waiting = [b""] * len(sequences), enumerate(sequences)

        async def work() -> None:
            for index, sequence in waiting:
                scores[index] = await self._requests.score(sequence, pools, index)

        tasks = [asyncio.create_task(work()) for _ in range(min(len(sequences), slots))]
        try:
            await asyncio.gather(*tasks)
        finally:
            _cancel(tasks)
        return scores

    def _samples(
        self,
        call: Call,
        number: int,
        pools: Pools,
        limit: int,
        send: Callable[[tuple[int, Packed]], None],
    ) -> Iterator[Coroutine[Any, Any, Packed]]:
        sampling, seconds = call.sampling, self._config.timeouts.rollout
        root = (self._config.seed, number) if sampling.seed is None else (int(sampling.seed),)

        async def sample(begun: Packed, prefixes: list[int], prompt: int, index: int) -> Packed:
            seed = derive_seed(*root, prompt, index)
            origin = {"call": number, "prompt_index": prompt, "sample_index": index, "seed": seed}
            label = call.labels[prompt - call.first] if call.labels else ""
            record = partial(
                self._run.add, tag=call.tag, label=label, images=begun.images, **origin
            )
            if begun.error:  # a refused prompt has no bound, so it is stored once
                return record(begun._replace(prompt_ids=b"") if index else begun)
            request = Request(begun, sampling, seed, seconds, call.in_pieces)
            place = prompt * sampling.n + index
            pieces = Pieces(lambda piece: send((place, piece))) if call.in_pieces else None
            return await self._requests.generate(request, pools, prefixes, call.tag, record, pieces)

        for prompt, begun in enumerate(call.prompts, call.first):
            if (length := len(begun.prompt_ids) // WIDTH) >= limit:
                detail = f"{length:,} tokens leave no room within max_model_len={limit:,}"
                begun = begun._replace(error=ErrorKind.PROMPT_TOO_LONG, error_detail=detail)
            prefixes = [] if begun.error else prefix_keys(begun.prompt_ids, begun.images)
            for index in range(sampling.n):
                yield sample(begun, prefixes, prompt, index)

    async def _until_written(self, number: int) -> None:
        """So that no resumed run draws a call's seeds again. One write serves all that queue."""
        if number >= self._written:
            counted = self._run.calls
            await asyncio.to_thread(self._run.flush)
            self._written = counted

    async def _let_the_disk_keep_up(self) -> None:
        await (asyncio.to_thread(self._run.catch_up) if self._run.is_behind else asyncio.sleep(0))

    def _choose(self, pool: str | None) -> tuple[Pools, int, int]:
        """The pools that may answer, the longest sequence that all take, and their slots."""
        self._run.check()
        self._replicas.check()
        policy = self._config.policy_pools
        pools = frozenset(policy if pool is None else [known_pool(pool, self._config.pools)])
        if pools <= policy.keys() and not self._versions.current.is_loadable:
            raise FleetError("a resumed run has no weights yet: publish your checkpoint first")
        if pool is None and self._config.mixes_profiles:
            raise ValueError(f"the pools differ in profile, so pass pool= one of {list(policy)}")
        if not self._replicas.may_serve(pools):
            raise FleetError(self._replicas.why_none_serves())
        started = [r.info for r in self._replicas.staying() if r.info and r.pool in pools]
        return pools, min(i.max_model_len for i in started), sum(i.capacity for i in started)


def share_of_a_chunk(finished: Finished) -> float:
    return sum(rollout.nbytes for _, rollout in finished) / CHUNK_BYTES


def known_pool(pool: str, known: Collection[str]) -> str:
    if pool not in known:
        raise ValueError(f"no pool is named {pool!r}.{suggest(str(pool), known)}")
    return pool


def _cancel(tasks: Collection[asyncio.Task[Any]]) -> None:
    """The call reports one error. Others that came with it have the same cause."""
    for task in tasks:
        if not task.cancel() and not task.cancelled():
            task.exception()
