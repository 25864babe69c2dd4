"""The fleet's own processes under load: long rollouts through Ray, and memory in a long run."""

import asyncio
import os
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, cast

import numpy as np
import psutil
import ray

from fleet import Fleet, FleetError, Sampling
from fleet.bench.faults import small_moe
from fleet.bench.measure import Result, compare, paired, scratch, step
from fleet.bench.simulated import SleepingReplica
from fleet.cluster import actors, connection
from fleet.cluster.hardware import RayHardware
from fleet.config import load_config
from fleet.engine.protocol import EngineInfo, Rank, Request
from fleet.packed import WIDTH, Packed
from fleet.plan import make_plan
from fleet.runs.records import read_steps

REPLICAS, SLOTS, PROMPTS, SAMPLES, PROMPT_TOKENS, TOKENS = 4, 256, 512, 8, 128, 4096
VOCABULARY, DRAWN = 150_000, 1 << 22
LEAST_ROLLOUTS_PER_SECOND, LONGEST_STALL_MS, TICK_SECONDS = 2000, 100, 0.005
EARLY, LATE, SAMPLED = 200, 2000, 20
SECONDS = 600


def throughput() -> Iterator[Result]:
    """Whole steps, as a trainer sees them: rollouts as lists, and a publish that stores them."""
    with scratch() as folder:
        model, pools = small_moe(folder), {"r": {"replicas": REPLICAS}}
        plan = make_plan(load_config({"model": folder, "run_dir": folder / "run", "pools": pools}))
        with connection.connect(plan):
            options = {
                "num_cpus": 0,
                "max_concurrency": actors.UNLIMITED_CALLS,
                **actors.UNRECORDED,
            }
            actor: Any = ray.remote(WatchedCoordinator).options(**options).remote()
            hardware = ScriptedHardware(plan, {}, 0)
            ray.get(actor.open.remote(plan, folder / "run", hardware, {}), timeout=SECONDS)
            ray.get(actor.start.remote(), timeout=SECONDS)
            fleet, stalls = Fleet(plan, actor, folder / "run"), list[float]()

            async def read_and_drop(prompts: list[list[int]]) -> None:
                async for _ in fleet.stream(prompts, Sampling(n=SAMPLES)):
                    pass

            def one_step(way: str) -> dict[str, float]:
                prompts = np.random.randint(300, size=(PROMPTS, PROMPT_TOKENS)).tolist()
                before, began = _cpu_seconds(), time.perf_counter()
                if way == "stream":
                    asyncio.run(read_and_drop(prompts))
                else:
                    fleet.generate(prompts, Sampling(n=SAMPLES))
                fleet.publish(model, reference=False)
                figures = {"step": time.perf_counter() - began}
                stalls.append(ray.get(actor.longest_stall.remote(), timeout=SECONDS))
                return figures | {part: now - before[part] for part, now in _cpu_seconds().items()}

            found = {
                way: paired(partial(one_step, way), rounds=5) for way in ("stream", "generate")
            }
            ray.get(actor.close.remote(None, False), timeout=SECONDS)
        steps = read_steps(folder / "run")
        if any(one["errors"] or one["tokens"] != PROMPTS * SAMPLES * TOKENS for one in steps):
            raise FleetError("some rollouts failed")
        nbytes = sum(file.stat().st_size for file in folder.glob("run/rollouts/**/*.parquet"))
    stored = {"stored_bytes_per_token": nbytes / sum(one["tokens"] for one in steps)}
    for way, seconds in found.items():
        speed, least = PROMPTS * SAMPLES / seconds["step"], LEAST_ROLLOUTS_PER_SECOND
        name, goal = f"{way}, rollouts of {TOKENS:,} tokens (scripted)", f"at least {least:,}"
        yield Result(name, speed, "rollouts/s", 0, goal, speed >= least, seconds | stored)
    stall, most = 1000 * max(stalls[1:]), LONGEST_STALL_MS
    yield Result(
        "the coordinator's longest stall", stall, "ms", 0, f"at most {most}", stall <= most, {}
    )


def memory() -> Iterator[Result]:
    """A real engine with a small model. Each figure is the median over the steps before."""
    with scratch() as folder:
        model, sizes = small_moe(folder), dict[int, list[dict[str, float]]]()
        config = {"model": folder, "run_dir": folder / "run", "pools": {"a": {}}}
        with Fleet.start(config | {"engine": {"max_model_len": 64}}) as fleet:
            for number in range(1, LATE + 1):
                fleet.generate([[number % 300, 5], [6, 7]], Sampling(n=4, max_tokens=2))
                fleet.log({"reward_mean": 0.5})
                step(model)
                fleet.publish(model)
                for mark in (mark for mark in (EARLY, LATE) if 0 <= mark - number < SAMPLED):
                    sizes.setdefault(mark, []).append(_resident())
    for name in sorted(set.intersection(*(set(one) for one in sizes[EARLY] + sizes[LATE]))):
        early, late = (median(one[name] for one in sizes[mark]) for mark in (EARLY, LATE))
        yield compare(f"memory at step {LATE:,}, {name}", late, "MiB", early, at_most=1.01)


def _cpu_seconds() -> dict[str, float]:
    spent = {"client_cpu": time.process_time(), "coordinator_cpu": 0.0, "other_cpu": 0.0}
    for process in psutil.Process().children(recursive=True):
        info = process.as_dict(["name", "cpu_times"])
        part = "coordinator_cpu" if "Watched" in info["name"] else "other_cpu"
        spent[part] += info["cpu_times"].user + info["cpu_times"].system
    return spent


def _resident() -> dict[str, float]:
    """Of each process, in MiB, without the files that it maps."""
    found = {}
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        if (info := process.as_dict(["name", "memory_info"]))["memory_info"]:
            name = "the trainer" if process.pid == os.getpid() else info["name"][:15]
            nbytes = info["memory_info"].rss - info["memory_info"].shared
            found[f"{name} ({process.pid})"] = nbytes / 2**20
    return {name: size for name, size in found.items() if size}


class WatchedCoordinator(actors.CoordinatorActor):
    _longest, _ticking = 0.0, None

    async def longest_stall(self) -> float:
        """Since the last time. It includes any wait for a core."""
        self._ticking = self._ticking or asyncio.create_task(self._tick())
        longest, self._longest = self._longest, 0
        return longest

    async def _tick(self) -> None:
        while True:
            began = time.perf_counter()
            await asyncio.sleep(TICK_SECONDS)
            self._longest = max(self._longest, time.perf_counter() - began - TICK_SECONDS)


class TokenSource(SleepingReplica):
    """Each rollout is a random stretch of tokens, logprobs and text that were drawn beforehand."""

    def __init__(self) -> None:
        super().__init__(SLOTS)
        self._draws = draws = np.random.default_rng()
        self._ids = (draws.zipf(1.2, DRAWN) % VOCABULARY).astype(np.int32)
        self._logprobs = (-draws.exponential(size=DRAWN)).astype(np.float32).tobytes()
        words = draws.integers(97, 123, (VOCABULARY, WIDTH), np.uint8)
        self._text, self._tokens = words[self._ids].tobytes().decode(), self._ids.tobytes()

    async def generate(self, request: Request) -> Packed:
        part = slice(at := WIDTH * int(self._draws.integers(DRAWN - TOKENS)), at + WIDTH * TOKENS)
        values = self._tokens[part], self._logprobs[part], self._text[part]
        return Packed(b"", *values, "length", ((self._version, TOKENS),))

    async def shares(self) -> Any:
        return {0: []}


class ScriptedActor(actors.ReplicaActor):
    async def start(self, lora_rank: int) -> EngineInfo:  # type: ignore[override]
        self._engine, node = cast(Any, TokenSource()), ray.get_runtime_context().get_node_id()
        self._engine.stop, self._engine.loader = lambda: None, self._engine
        info = await self._engine.start(lora_rank)
        return cast(EngineInfo, replace(info, ranks=(Rank(node, 0),)))

    async def progress(self) -> Any:  # type: ignore[override]
        return await cast(Any, self._engine).progress()


class ScriptedHardware(RayHardware):
    def launch(self, pool: str, replica: str, restarts: int) -> actors.RemoteEngine:
        options = {"num_cpus": 0, "max_concurrency": actors.UNLIMITED_CALLS, **actors.UNRECORDED}
        actor: Any = ray.remote(ScriptedActor).options(**options)
        self._actors[replica] = actor.remote(replica, self._plan, self._pools[pool], Path())
        return actors.RemoteEngine(self._actors[replica], *self._shared)
