"""The control plane's own speed, over replicas that only sleep. No config can select those."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from fleet import Fleet, PublishReport, Sampling
from fleet.bench.measure import Result, compare, paired, scratch, timed
from fleet.cluster.actors import collect_garbage_less_often
from fleet.config import Task, Train, dump_config, load_config
from fleet.control.calls import Call
from fleet.control.coordinator import Coordinator
from fleet.engine.canary import TOKENS, Probe, Sample
from fleet.engine.protocol import (
    INTERRUPTED,
    EngineInfo,
    Findings,
    Image,
    Progress,
    Rank,
    Report,
    Request,
)
from fleet.packed import WIDTH, Packed, pack, unpack
from fleet.recipes.episodes import EpisodeRunner
from fleet.recipes.functions import FunctionCall
from fleet.recipes.loop import Trainer, train
from fleet.recipes.task import load_task
from fleet.runs.writer import RunWriter
from fleet.sync.layout import Share, Spans
from fleet.sync.manifest import Entry
from fleet.sync.staging import Origin, Sent, Store
from fleet.types import MAX_TOP_LOGPROBS, Load

NODE = "scripted"
ROLLOUTS, SAMPLES = 16_384, 8
LEAST_ROLLOUTS_PER_SECOND = 5000
TAIL_REPLICAS, TAIL_SLOTS, TAIL_REQUESTS = 16, 4, 1024
STEPS, STEP_MS = 20, 500


def measure() -> Iterator[Result]:
    collect_garbage_less_often()  # as in the coordinator's actor
    cost = paired(lambda: {str(n): asyncio.run(_microseconds_each(n)) for n in (16, 256)})
    speed, floor = 1e6 / cost["256"], LEAST_ROLLOUTS_PER_SECOND
    name, met = "control plane, 256 replicas (simulated)", speed >= floor
    yield Result(name, speed, "rollouts/s", 1e6 / cost["16"], f"at least {floor:,}", met, {})
    name = "cost per rollout, 256 replicas (simulated)"
    yield compare(name, cost["256"], "µs", cost["16"], at_most=1.5)

    cost = paired(lambda: {str(n): asyncio.run(_publish_microseconds(n)) for n in (64, 4096)})
    name = "publish, for each of 4,096 replicas (simulated)"
    yield compare(name, cost["4096"], "µs", cost["64"], at_most=1.5)

    draws = random.Random(0)
    tail = paired(lambda: asyncio.run(_heavy_tailed(draws)), rounds=5)
    name, ours, chunks = "heavy-tailed batch (simulated)", tail.pop("fleet"), tail.pop("chunks")
    yield compare(name, ours, "rollouts/s", chunks, at_least=1.3, **tail)

    loop = paired(lambda: {str(ahead): asyncio.run(_steps_per_second(ahead)) for ahead in (0, 1)})
    yield compare("asynchronous loop (simulated)", loop["1"], "steps/s", loop["0"], at_least=1.8)


async def _microseconds_each(replicas: int) -> float:
    """A whole step: routing, counting, the publish, and writing the rollouts."""
    prompts = [[0, index, *range(126)] for index in range(ROLLOUTS // SAMPLES)]
    async with scripted_fleet(replicas, capacity=32) as coordinator:
        began = time.perf_counter()
        await generate(coordinator, prompts, Sampling(n=SAMPLES))
        await publish(coordinator)
        return (time.perf_counter() - began) / ROLLOUTS * 1e6


async def _publish_microseconds(replicas: int) -> float:
    """For each replica."""
    async with scripted_fleet(replicas, capacity=32) as coordinator:
        await publish(coordinator)
        began, publishes = time.perf_counter(), -(-1024 // replicas)
        for _ in range(publishes):
            await publish(coordinator)
        return (time.perf_counter() - began) / publishes / replicas * 1e6


async def _heavy_tailed(draws: random.Random) -> dict[str, float]:
    """Lengths are log-normal, partly by prompt and partly by sample, up to 16 times the median."""
    typical = [draws.lognormvariate(3, 0.8) for _ in range(TAIL_REQUESTS // SAMPLES)]
    lengths = [
        min(320, round(ms * draws.lognormvariate(0, 0.6))) for ms in typical for _ in range(SAMPLES)
    ]
    prompts = [[ms, index] for index, ms in enumerate(lengths)]

    async def split(replica_of: Callable[[int], int]) -> None:
        replicas = [SleepingReplica(TAIL_SLOTS) for _ in range(TAIL_REPLICAS)]
        requests = (Request(Packed(pack(prompt)), Sampling(), 0, 60) for prompt in prompts)
        await asyncio.gather(*(replicas[replica_of(i)].generate(r) for i, r in enumerate(requests)))

    async def speed(work: Coroutine[Any, Any, object]) -> float:
        began = time.perf_counter()
        await work
        return TAIL_REQUESTS / (time.perf_counter() - began)

    async with scripted_fleet(TAIL_REPLICAS, TAIL_SLOTS) as coordinator:
        return {
            "fleet": await speed(generate(coordinator, prompts, Sampling())),
            "chunks": await speed(split(lambda index: index * TAIL_REPLICAS // TAIL_REQUESTS)),
            "dealt_in_turn": await speed(split(lambda index: index % TAIL_REPLICAS)),
        }


async def _steps_per_second(ahead: int) -> float:
    """The built-in loop, with a trainer that sleeps as long as a batch takes to generate."""
    settings, loop = Train(steps=STEPS, prompts=4), asyncio.get_running_loop()

    def start(work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, loop)

    async def stream(prompts: Sequence[Any], sampling: Sampling, **_: Any) -> AsyncIterator[Any]:
        work = generate(coordinator, [[STEP_MS]] * len(prompts), sampling)
        for place, rollout in await asyncio.wrap_future(start(work)):
            yield place, rollout.unpack([STEP_MS])

    def update(*_: object) -> dict[str, float]:
        time.sleep(STEP_MS / 1000)
        return {}

    capacity = settings.prompts * settings.samples // 2  # one batch fills the fleet
    async with scripted_fleet(2, capacity, max_staleness=ahead) as coordinator:
        fleet = cast(
            Fleet, SimpleNamespace(stream=stream, log=lambda _: None, log_rewards=lambda *_: None)
        )
        trainer = SimpleNamespace(
            update=update, publish=lambda: start(publish(coordinator)).result(60)
        )
        runner = EpisodeRunner(fleet, load_task(Task(), 0), FunctionCall.run)
        steps = train(runner, cast(Trainer, trainer), settings, ahead=ahead)
        return STEPS / await asyncio.to_thread(timed, lambda: list(steps))


class SleepingReplica:
    """A prompt's first token says how many milliseconds its rollout takes."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._version, self._logprob = capacity, 0, -1.0
        self._slots = asyncio.Semaphore(capacity)
        self._sleeping: dict[asyncio.Timeout, int] = {}

    async def start(self, lora_rank: int) -> EngineInfo:
        return EngineInfo(0, (Rank(NODE, 0),), NODE, 1 << 20, self._capacity, Findings())

    async def shares(self) -> dict[int, Share]:
        return {0: [("w", ())]}

    async def generate(self, request: Request) -> Packed:
        """It gives a token every 10 ms, and one at least."""
        begun, clock = request.begun, asyncio.get_running_loop().time
        (milliseconds,), ending = unpack(begun.prompt_ids[:WIDTH]), "length"
        tokens = max(1, milliseconds // 10) - begun.tokens
        async with self._slots:
            try:
                async with asyncio.timeout(None) as sleep:
                    began = clock()
                    self._sleeping[sleep] = [*begun.weight_versions, (self._version, 0)][0][0]
                    await asyncio.sleep(milliseconds / 1000 - begun.tokens / 100)
            except TimeoutError:
                tokens, ending = min(tokens - 1, int((clock() - began) * 100)), INTERRUPTED
            finally:
                del self._sleeping[sleep]
        return begun._replace(
            token_ids=begun.token_ids + pack([1]) * tokens,
            logprobs=begun.logprobs + pack([-1.0], "f") * tokens,
            weight_versions=begun.weight_versions + ((self._version, tokens),) * bool(tokens),
            finish_reason=ending,
        )

    async def interrupt(self, oldest: int) -> None:
        for sleep, first in self._sleeping.items():
            if first >= oldest and not sleep.expired():
                sleep.reschedule(0)

    async def reload(self, version: int, image: Image | None) -> Findings:
        self._version, self._logprob = version, -2.0 if image and image.scrambled else -1.0
        return Findings()

    async def sleep(self) -> None:
        self._logprob = math.nan

    async def probe(self) -> Probe:
        candidates = {token: self._logprob - token for token in range(MAX_TOP_LOGPROBS)}
        return [Sample([1], [0] * TOKENS, [candidates] * TOKENS, [self._version] * TOKENS)] * 8

    async def stream(self, request: Request, report: Report) -> Packed:
        return await self.generate(request)

    async def score(self, sequence: Packed) -> bytes:
        return pack([-1.0] * (len(sequence.prompt_ids) // WIDTH - 1), "f")

    async def progress(self) -> Progress:
        return Progress()

    async def ping(self) -> Load:
        return Load()


class SleepingStore:
    """It holds nothing, and agrees to everything."""

    async def _agree(self, *_: Any) -> None:
        pass

    begin = keep = ping = _agree

    async def seal(self, publish_id: int, spans: Spans) -> tuple[str, Any]:
        return NODE, np.zeros(len(spans), np.uint64)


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
    with scratch() as folder:
        config = load_config({"model": NODE, "pools": {"r": {"replicas": replicas}}, **keys})
        run = RunWriter(folder, dump_config(config))
        coordinator = Coordinator(config, SleepingHardware(capacity), run, 0)
        try:
            await coordinator.start()
            yield coordinator
        finally:
            await coordinator.close()


async def generate(
    coordinator: Coordinator, prompts: list[list[int]], sampling: Sampling
) -> list[tuple[int, Packed]]:
    call = Call([Packed(pack(prompt)) for prompt in prompts], sampling, None, "train")
    return [pair async for finished in coordinator.calls.generate(call) for pair in finished]


async def publish(coordinator: Coordinator) -> PublishReport:
    publisher = coordinator.publisher
    await publisher.lay_out({"w": Entry("uint8", 1, ())})
    staging = await publisher.begin({}, False, [Origin(NODE)])
    return await publisher.commit(staging.publish_id, np.zeros(1, np.uint64), [Sent()])
