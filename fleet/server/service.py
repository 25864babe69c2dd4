"""What the routes do with the fleet."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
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

    async def whole(self, order: Order, answer: Answer) -> Json:
        choices = {index: rollout async for index, rollout in self._choices(order)}
        return answer.usage(choices) | answer.of(choices)

    async def events(self, order: Order, answer: Answer) -> AsyncGenerator[bytes]:
        choices = {}
        try:
            async with aclosing(self._choices(order)) as finished:
                async for index, choices[index] in finished:
                    yield _event(answer.of({index: choices[index]}))
            if order.usage:
                yield _event(answer.usage(choices))
        except Refusal as refusal:
            yield _event(refusal.body)
        yield b"data: [DONE]\n\n"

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


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
