"""What the routes do with the fleet."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from fleet import Fleet, Rollout
from fleet.config import Config
from fleet.server import weights
from fleet.server.answers import Answer, Json
from fleet.server.orders import Order
from fleet.server.refusals import Refusal, of_rollout, refusing


class Service:
    def __init__(self, fleet: Fleet, config: Config, root: Path | None) -> None:
        self.fleet, self.pool, self._root = fleet, config.serve.pool, root
        self.open = asyncio.Event()
        """Cleared by /pause. A publish drains the replicas by itself, so only new requests wait."""
        self.open.set()
        self._patience = config.timeouts.rollout
        self._publishing = asyncio.Lock()

    async def whole(self, order: Order, answer: Answer) -> bytes:
        choices = {index: rollout async for index, rollout in self._choices(order)}
        return await _encoded(lambda: answer.usage(choices) | answer.of(choices))

    async def events(self, order: Order, answer: Answer) -> AsyncGenerator[bytes]:
        """A refusal before the first is raised, since it can still have a status."""
        choices: dict[int, Rollout] = {}
        try:
            async with aclosing(self._choices(order)) as finished:
                async for index, rollout in finished:
                    choices[index] = rollout
                    yield _event(await _encoded(partial(answer.of, {index: rollout})))
            if order.usage:
                yield _event(msgspec.json.encode(answer.usage(choices)))
        except Refusal as refusal:
            if not choices:
                raise
            yield _event(msgspec.json.encode(refusal.body))
        yield _event(b"[DONE]")

    async def update(self, weight_dir: Any) -> Json:
        async with self._publishing:
            with refusing():
                folder = await asyncio.to_thread(weights.admit, weight_dir, self._root)
                report = await asyncio.to_thread(self.fleet.publish, folder)
        return {"status": "ok", "weight_version": report.version, "replicas": report.replicas}

    async def _choices(self, order: Order) -> AsyncGenerator[tuple[int, Rollout]]:
        """After a failure the rest still finish, so that each is counted. Then it is raised."""
        try:
            await asyncio.wait_for(self.open.wait(), self._patience)
        except TimeoutError:
            raise Refusal(f"paused for more than {self._patience:g} s", 503, "paused") from None
        failures = []
        with refusing():
            stream = self.fleet.stream(order.prompts, order.sampling, pool=self.pool)
            async with aclosing(stream):
                async for index, rollout in stream:
                    if rollout.error:
                        failures.append(of_rollout(index, rollout))
                    elif not failures:
                        yield index, rollout
        if failures:
            raise min(failures, key=lambda failure: failure.status)  # one that is not tried again


async def _encoded(shape: Callable[[], Json]) -> bytes:
    """A large answer takes seconds, in which other clients must be served."""
    return await asyncio.to_thread(lambda: msgspec.json.encode(shape()))


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
