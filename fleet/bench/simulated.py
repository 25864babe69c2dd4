"""The control plane's own speed, and what its scheduling gains. The replicas are scripted."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any, cast

from fleet import Fleet, Rollout, Sampling
from fleet.bench.measure import Result, compare, paired, timed
from fleet.bench.scripted import SleepingReplica, publish, scripted_fleet
from fleet.cluster.actors import collect_garbage_less_often
from fleet.config import Task, Train
from fleet.engine.protocol import Request
from fleet.recipes.episodes import EpisodeRunner
from fleet.recipes.functions import FunctionCall
from fleet.recipes.loop import Trainer, grpo
from fleet.recipes.task import load_task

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
    yield compare(
        "cost per rollout, 256 replicas (simulated)", cost["256"], "µs", cost["16"], at_most=1.5
    )

    draws = random.Random(0)
    tail = paired(lambda: asyncio.run(_heavy_tailed(draws)), rounds=5)
    yield compare(
        "heavy-tailed batch (simulated)",
        tail["fleet"],
        "rollouts/s",
        tail["chunks"],
        at_least=1.3,
        dealt_in_turn=tail["dealt"],
    )

    loop = paired(lambda: {str(ahead): asyncio.run(_steps_per_second(ahead)) for ahead in (0, 1)})
    yield compare("asynchronous loop (simulated)", loop["1"], "steps/s", loop["0"], at_least=1.8)


async def _microseconds_each(replicas: int) -> float:
    """A whole step: routing, counting, the publish, and writing the rollouts."""
    prompts = [[0, index, *range(126)] for index in range(ROLLOUTS // SAMPLES)]
    async with scripted_fleet(replicas, capacity=32) as coordinator:
        began = time.perf_counter()
        await coordinator.requests.generate(prompts, Sampling(n=SAMPLES), None, "train")
        await publish(coordinator)
        return (time.perf_counter() - began) / ROLLOUTS * 1e6


async def _heavy_tailed(draws: random.Random) -> dict[str, float]:
    """Lengths are log-normal, partly by prompt and partly by sample, up to 16 times the median."""
    typical = [draws.lognormvariate(3, 0.8) for _ in range(TAIL_REQUESTS // SAMPLES)]
    lengths = [
        min(320, round(ms * draws.lognormvariate(0, 0.6))) for ms in typical for _ in range(SAMPLES)
    ]
    prompts = [[ms, index] for index, ms in enumerate(lengths)]

    async def split(replica_of: Callable[[int], int]) -> None:
        replicas = [SleepingReplica(TAIL_SLOTS) for _ in range(TAIL_REPLICAS)]
        requests = (Request(Rollout(prompt_ids=prompt), Sampling(), 0, 60) for prompt in prompts)
        await asyncio.gather(*(replicas[replica_of(i)].generate(r) for i, r in enumerate(requests)))

    async def speed(work: Coroutine[Any, Any, object]) -> float:
        began = time.perf_counter()
        await work
        return TAIL_REQUESTS / (time.perf_counter() - began)

    async with scripted_fleet(TAIL_REPLICAS, TAIL_SLOTS) as coordinator:
        return {
            "fleet": await speed(coordinator.requests.generate(prompts, Sampling(), None, "train")),
            "chunks": await speed(split(lambda index: index * TAIL_REPLICAS // TAIL_REQUESTS)),
            "dealt": await speed(split(lambda index: index % TAIL_REPLICAS)),
        }


async def _steps_per_second(ahead: int) -> float:
    """The built-in loop, with a trainer that sleeps as long as a batch takes to generate."""
    settings, loop = Train(steps=STEPS, prompts=4), asyncio.get_running_loop()

    def start(work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, loop)

    async def stream(prompts: Sequence[Any], sampling: Sampling, **_: Any) -> AsyncIterator[Any]:
        work = coordinator.requests.generate([[STEP_MS]] * len(prompts), sampling, None, "train")
        for pair in enumerate((await asyncio.wrap_future(start(work))).rollouts):
            yield pair

    def update(_: object) -> dict[str, float]:
        time.sleep(STEP_MS / 1000)
        return {}

    capacity = settings.prompts * settings.samples // 2  # one batch fills the fleet
    async with scripted_fleet(2, capacity, max_staleness=ahead) as coordinator:
        fleet = cast(Fleet, SimpleNamespace(stream=stream, log=lambda _: None))
        trainer = SimpleNamespace(
            update=update, publish=lambda: start(publish(coordinator)).result(60)
        )
        runner = EpisodeRunner(fleet, load_task(Task(), 0), FunctionCall.run)
        steps = grpo(runner, cast(Trainer, trainer), settings, ahead=ahead)
        return STEPS / await asyncio.to_thread(timed, lambda: list(steps))
