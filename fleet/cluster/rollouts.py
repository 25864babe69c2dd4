"""A client's side of generating: its prompts go out packed, and come back as Rollouts."""

import asyncio
import secrets
import threading
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import ray
from ray.actor import ActorProxy

from fleet.cluster.actors import CoordinatorActor
from fleet.cluster.batching import Caller
from fleet.cluster.waiting import await_while_responsive, items_while_responsive, while_responsive
from fleet.control.calls import Call, Finished
from fleet.errors import FleetError
from fleet.models.prompts import Given, images_of
from fleet.packed import Packed, pack
from fleet.types import PIECE, Batch, ErrorKind, Rollout

WHOLE_STREAM = 256  # rollouts. A larger one is sent in parts, as it is read
PARTS_AHEAD = 4  # of the reader. Together they fill the replicas twice

T = TypeVar("T")
Encoded = list[int] | Rollout
"""A prompt's token ids, or the failed rollout that stands for each of its samples."""
Coordinator = ActorProxy[CoordinatorActor]
Send = Callable[[Call, Callable[[Finished], None]], Awaitable[object]]
"""Runs a call, and reports its rollouts as they finish. Cancelling it frees the rest."""


class PendingBatch:
    """What `Fleet.submit` returns."""

    def __init__(self, coordinator: Callable[[], Coordinator], call: Call, prompts: list[Encoded]):
        self._coordinator, self._call, self._prompts = coordinator, call, prompts
        self._stream: Any = coordinator().generate.remote(_with(call, prompts))
        self._rollouts: dict[int, Rollout] = {}
        self._unread: deque[Any] = deque()
        """A part leaves it only once it is unpacked, so that `result` can be asked again."""
        self._reading = threading.Lock()

    def result(self) -> Batch:
        with self._reading:
            self._read()
            if self._stream:
                for reference in items_while_responsive(self._stream, self._coordinator()):
                    self._unread.append(reference)
                    self._read()
                self._stream = None
        places = range(len(self._prompts) * self._call.sampling.n)
        return Batch(rollouts=[self._rollouts[place] for place in places])

    def _read(self) -> None:
        while self._unread:
            finished = while_responsive(self._unread[0], self._coordinator())
            self._rollouts.update(_unpacked(finished, self._call, self._prompts))
            self._unread.popleft()

    def _cancel(self) -> None:
        if self._stream:
            ray.cancel(self._stream, recursive=False)


def generate(coordinator: Callable[[], Coordinator], call: Call, prompts: list[Encoded]) -> Batch:
    pending = PendingBatch(coordinator, call, prompts)
    try:
        return pending.result()
    except KeyboardInterrupt:  # no one could ask for the result again
        pending._cancel()
        raise


async def send_alone(
    coordinator: Coordinator, call: Call, report: Callable[[Finished], None]
) -> None:
    """Ray delivers its rollouts even while the caller's loop is blocked, as by a training step."""
    items: Any = coordinator.generate.remote(call)

    async def read() -> None:
        async for reference in items:
            report(await reference)

    try:
        await await_while_responsive(read(), coordinator)
    finally:
        ray.cancel(items, recursive=False)


class Channel:
    """Calls that travel together. Their rollouts wait in the coordinator until the loop runs."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._open()

    async def __call__(self, call: Call, report: Callable[[Finished], None]) -> None:
        await self._caller(call, report)

    def _open(self) -> None:
        coordinator, name = self._coordinator, secrets.token_hex(8)

        async def answer(reference: Awaitable[T]) -> T:
            try:
                return await await_while_responsive(reference, coordinator)
            except FleetError:
                # Should the coordinator recover, this `collect` would take later calls' rollouts.
                coordinator.close_channel.remote(name)
                if self._caller is caller:
                    self._open()
                raise

        self._caller = caller = Caller[Call, Finished](
            lambda calls: answer(coordinator.submit.remote(name, calls)),
            lambda: answer(coordinator.collect.remote(name)),
        )


async def stream(
    coordinator: Coordinator,
    call: Call,
    prompts: Sequence[Given],
    encode: Callable[[Sequence[Given]], list[Encoded]],
    channel: Send | None = None,
) -> AsyncGenerator[tuple[int, Rollout]]:
    """No more is begun than would fill the replicas twice, beyond what has been read."""
    n, size = call.sampling.n, max(1, len(prompts))
    send = channel or partial(send_alone, coordinator)
    if len(prompts) * n > WHOLE_STREAM:
        opening = coordinator.open_stream.remote(call.pool)
        number, slots = await await_while_responsive(opening, coordinator)
        call, size = call._replace(number=number), -(-2 * slots // (PARTS_AHEAD * n))
    arrived: asyncio.Queue[Iterator[tuple[int, Rollout]] | asyncio.Task[None]] = asyncio.Queue()
    firsts, parts = deque(range(0, max(1, len(prompts)), size)), set[asyncio.Task[None]]()

    async def receive(part: Call, encoded: list[Encoded]) -> None:
        def report(finished: Finished) -> None:
            arrived.put_nowait(_unpacked(finished, part, encoded))

        await send(_with(part, encoded), report)

    unread = 0
    try:
        while firsts or parts:
            if firsts and unread <= (PARTS_AHEAD - 1) * size * n:
                first = firsts.popleft()
                encoded = await asyncio.to_thread(encode, prompts[first : first + size])
                parts.add(task := asyncio.create_task(receive(call._replace(first=first), encoded)))
                task.add_done_callback(arrived.put_nowait)
                unread += len(encoded) * n
            elif isinstance(item := await arrived.get(), asyncio.Task):
                parts.remove(item)
                item.result()
            else:
                for pair in item:
                    unread -= pair[1].finish_reason != PIECE
                    yield pair
    finally:
        for task in parts:
            task.cancel()
        await asyncio.gather(*parts, return_exceptions=True)  # the first error is on its way


def packed(prompt: Encoded) -> Packed:
    if isinstance(prompt, Rollout):
        return Packed.of(prompt)
    return Packed(pack(prompt), images=images_of(prompt))


def _with(call: Call, prompts: list[Encoded]) -> Call:
    labels = call.labels[call.first : call.first + len(prompts)]
    return call._replace(prompts=[*map(packed, prompts)], labels=labels)


def _unpacked(
    finished: Finished, call: Call, prompts: list[Encoded]
) -> Iterator[tuple[int, Rollout]]:
    """Each rollout has lists of its own, but for the prompt of a piece or of a refusal."""
    for place, rollout in finished:
        prompt = prompts[place // call.sampling.n - call.first]
        ids = [] if isinstance(prompt, Rollout) else prompt
        if images := images_of(prompt):
            rollout = rollout._replace(images=images)
        shares = rollout.error is ErrorKind.PROMPT_TOO_LONG or rollout.finish_reason == PIECE
        yield place, rollout.unpack(ids if shares else [*ids])
