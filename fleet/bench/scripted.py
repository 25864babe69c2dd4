"""The real control plane over replicas that only sleep. No config can select them."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from fleet import PublishReport, Rollout
from fleet.config import dump_config, load_config
from fleet.control.coordinator import Coordinator
from fleet.engine.canary import Probe, Sample
from fleet.engine.protocol import INTERRUPTED, EngineInfo, Findings, Image, Request
from fleet.runs.writer import RunWriter
from fleet.sync.manifest import lay_out
from fleet.sync.staging import Sent, Store

NODE = "scripted"


class SleepingReplica:
    """A prompt's first token says how many milliseconds its rollout takes."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._version, self._logprob = capacity, 0, -1.0
        self._slots = asyncio.Semaphore(capacity)
        self._sleeping: dict[asyncio.Timeout, int] = {}

    async def start(self, lora_rank: int, prove: bool) -> EngineInfo:
        return EngineInfo(0, (NODE,), NODE, 1 << 20, self._capacity, Findings())

    async def generate(self, request: Request) -> Rollout:
        """It gives a token every 10 ms, and one at least."""
        begun, clock = request.begun, asyncio.get_running_loop().time
        tokens, ending = max(1, begun.prompt_ids[0] // 10) - len(begun.token_ids), "length"
        async with self._slots:
            try:
                async with asyncio.timeout(None) as sleep:
                    began, self._sleeping[sleep] = (
                        clock(),
                        [*begun.weight_versions, self._version][0],
                    )
                    await asyncio.sleep(begun.prompt_ids[0] / 1000 - len(begun.token_ids) / 100)
            except TimeoutError:
                tokens, ending = min(tokens - 1, int((clock() - began) * 100)), INTERRUPTED
            finally:
                del self._sleeping[sleep]
        return replace(
            begun,
            token_ids=begun.token_ids + [1] * tokens,
            logprobs=begun.logprobs + [-1.0] * tokens,
            weight_versions=begun.weight_versions + [self._version] * tokens,
            finish_reason=ending,
        )

    async def interrupt(self, oldest: int) -> None:
        for sleep, first in self._sleeping.items():
            if first >= oldest and not sleep.expired():
                sleep.reschedule(0)

    async def reload(self, version: int, image: Image | None) -> Findings:
        self._version, self._logprob = version, -2.0 if image and image.scrambled else -1.0
        return Findings()

    async def probe(self) -> Probe:
        return [Sample([1], [1], [{1: self._logprob}], [self._version])]

    async def score(self, token_ids: list[int]) -> list[float]:
        return [-1.0] * (len(token_ids) - 1)

    async def ping(self) -> None:
        pass


class SleepingStore:
    """It holds nothing, and agrees to everything."""

    async def _agree(self, *_: Any) -> str:
        return NODE

    begin = verify = keep = _agree


class SleepingHardware:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def nodes(self) -> set[str]:
        return {NODE}

    def launch(self, pool: str, replica: str, restarts: int) -> SleepingReplica:
        return SleepingReplica(self._capacity)

    def open_store(self, node: str) -> Store:
        return cast(Store, SleepingStore())

    async def reserve(self, pool: str, replicas: Sequence[str]) -> None:
        pass

    async def release(self, replica: str, *, gently: bool) -> None:
        pass


@asynccontextmanager
async def scripted_fleet(replicas: int, capacity: int, **keys: Any) -> AsyncIterator[Coordinator]:
    with TemporaryDirectory(prefix="fleet-bench-") as folder:
        config = load_config({"model": NODE, "pools": {"r": {"replicas": replicas}}, **keys})
        run = RunWriter(Path(folder), dump_config(config))
        coordinator = Coordinator(config, SleepingHardware(capacity), run, 0)
        try:
            await coordinator.start()
            yield coordinator
        finally:
            await coordinator.close()


async def publish(coordinator: Coordinator) -> PublishReport:
    staging = await coordinator.publisher.begin(lay_out([("w", "uint8", 1, (1,))]), False, NODE)
    return await coordinator.publisher.commit(staging.publish_id, {"w": 0}, Sent())
