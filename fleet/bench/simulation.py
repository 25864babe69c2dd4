"""A long run under random faults: the real control plane, over scripted replicas, in virtual time.

A version's weights are one number, which a replica shows in its tokens and in its canary.
"""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, cast

import numpy as np

from fleet import ErrorKind, FleetError, PublishRejected, Sampling
from fleet.bench.measure import Result, scratch
from fleet.bench.simulated import SleepingHardware, generate
from fleet.bench.virtual_time import VirtualLoop
from fleet.config import dump_config, load_config
from fleet.control.coordinator import Coordinator
from fleet.engine.canary import Probe, Sample
from fleet.engine.protocol import EngineInfo, Findings, Image, Progress, Rank, Request
from fleet.engine.protocol import WeightsDamaged as Damaged
from fleet.errors import RequestRefused
from fleet.packed import Packed, pack, unpack
from fleet.runs.records import read_steps
from fleet.runs.writer import RunWriter
from fleet.sync.layout import Share, Spans
from fleet.sync.manifest import Entry
from fleet.sync.staging import Origin, Sent, Store
from fleet.types import Load

STEPS, FAULTS, REPLICAS, PROMPTS, SAMPLES = 10_000, 1000, 7, 4, 2
CRASHING_PROMPT = 999
OF_A_REPLICA = ["crash", "freeze", "freeze in a load", "skip a load", "damage", "lose the store"]
OF_A_STEP = ["crashing prompt", "dead trainer", "NaN weights", "lethal weights", "lucky weights"]
KINDS = [*OF_A_REPLICA, *OF_A_STEP, "scale"]


def measure(steps: int = STEPS, faults: int = FAULTS, seed: int = 0) -> Iterator[Result]:
    with scratch() as folder, asyncio.Runner(loop_factory=partial(VirtualLoop, 1e8)) as runner:
        keys = {"pools": {"r": {"replicas": REPLICAS}}, "recovery": {"max_restarts": 10}}
        config = load_config({"model": "scripted", "timeouts": {"heartbeat": 30}, **keys})
        simulation = Simulation(random.Random(seed))
        coordinator = Coordinator(config, simulation, RunWriter(folder, dump_config(config)), 0)
        counts = runner.run(simulation.run(coordinator, steps, faults))
        counted = sum(step["rollouts"] for step in read_steps(folder))
    counts["lost"] = abs(counts["asked"] - counts["returned"]) + abs(counts["asked"] - counted)
    bad = sum(counts[name] for name in ("wrong", "lost", "failed", "stops", "bad_commits"))
    name = f"{steps:,} steps under {faults:,} faults (simulated)"
    yield Result(name, bad, "wrong, lost or stopped", 0, "none", not bad, dict(counts))


class Simulation(SleepingHardware):
    """It is also the hardware. Each replica is on a node of its own, which has its name."""

    def __init__(self, draws: random.Random) -> None:
        self.counts, self.flaws = Counter[str](), dict[int, str]()
        self._draws, self._weights, self._versions = draws, 0, {0: 0}
        self._replicas: dict[str, FaultyReplica] = {}
        self._stores: dict[str, NumberStore] = {}
        self._struck: set[str] = set()
        """The replicas that had a fault during the publish in progress."""

    def nodes(self) -> set[str]:
        return {f"r-{index}" for index in range(REPLICAS)}

    def launch(self, pool: str, replica: str, restarts: int) -> Any:
        self._replicas[replica] = FaultyReplica(replica, self.flaws)
        return self._replicas[replica]

    async def release(self, replica: str, *, gently: bool) -> None:
        self._replicas.pop(replica, None)

    def open_store(self, node: str) -> Store:
        self._stores[node] = NumberStore()
        return cast(Store, self._stores[node])

    async def run(self, coordinator: Coordinator, steps: int, faults: int) -> Counter[str]:
        """Faults come in bursts of up to four, each at a random moment of its step."""
        self._fleet, plan = coordinator, dict[int, list[str]]()
        while self.counts["faults"] < faults:
            size = min(self._draws.randint(1, 4), faults - self.counts["faults"])
            kinds = self._draws.choices(KINDS, k=size)
            plan.setdefault(self._draws.randrange(steps), []).extend(kinds)
            self.counts["faults"] += size
        await coordinator.start()
        try:
            await coordinator.publisher.lay_out({"w": Entry("uint8", 1, ())})
            async with asyncio.TaskGroup() as striking:
                for step in range(steps):
                    for kind in plan.get(step, []):
                        striking.create_task(self._strike(kind))
                    await self._step(plan.get(step, []))
        finally:
            await coordinator.close()
        return self.counts

    async def _strike(self, kind: str) -> None:
        await asyncio.sleep(self._draws.uniform(0, 3))
        name = self._draws.choice(sorted(self._replicas))
        if kind == "scale":
            with suppress(FleetError):  # a fault may strike the one that joins
                await self._fleet.scale(self._draws.randint(REPLICAS - 2, REPLICAS + 2), None)
        elif kind == "lose the store" and name in self._stores:
            self._stores[name].kill()
        elif kind in OF_A_REPLICA:
            self._replicas[name].fault = kind
            self._struck.add(name)

    async def _step(self, kinds: list[str]) -> None:
        prompts = [[index] for index in range(PROMPTS)]
        prompts += [[CRASHING_PROMPT]] * ("crashing prompt" in kinds)
        self.counts["asked"] += len(prompts) * SAMPLES
        for place, rollout in await generate(self._fleet, prompts, Sampling(n=SAMPLES)):
            self.counts["returned"] += 1
            if rollout.error:
                crashing = prompts[place // SAMPLES] == [CRASHING_PROMPT]
                self.counts[rollout.error if crashing else "failed"] += 1
            elif unpack(rollout.token_ids) != [self._versions[rollout.weight_versions[0][0]]]:
                self.counts["wrong"] += 1
        for kind in (kind for kind in kinds if kind in OF_A_STEP[1:]):
            self.counts["bad_commits" if await self._publish(kind) else "rejected_rightly"] += 1
        while not await self._publish(None):
            sound = len(self._replicas.keys() - self._struck)
            self.counts["stops" if 2 * sound > len(self._replicas) else "without_a_quorum"] += 1

    async def _publish(self, flaw: str | None) -> bool:
        """Whether it committed."""
        self._struck = {name for name, replica in self._replicas.items() if replica.fault}
        self._weights = weights = self._weights + 1
        publisher, self.flaws[weights] = self._fleet.publisher, flaw or ""
        try:
            number = (await publisher.begin({}, True, [Origin("r-0")])).publish_id
            await publisher.write(number, dict.fromkeys(self._stores, cast(Any, weights)))
            sums = np.array([weights], np.uint64)
            committing = asyncio.create_task(publisher.commit(number, sums, [Sent()]))
            while flaw != "dead trainer" and (request := await publisher.next_to_score(number)):
                publisher.scored(number, [[-float(weights)]] * len(request.sequences))
            self._versions[(await committing).version] = weights
        except PublishRejected:
            return False
        return True


class FaultyReplica:
    def __init__(self, name: str, flaws: dict[int, str]) -> None:
        self.fault: str | None = None
        self._name, self._flaws, self._version, self._weights = name, flaws, 0, 0

    async def start(self, lora_rank: int) -> EngineInfo:
        await self._work(30)
        return EngineInfo(0, (Rank(self._name, 0),), self._name, 16, 4, Findings())

    async def shares(self) -> dict[int, Share]:
        return {0: [("w", ())]}

    async def generate(self, request: Request) -> Packed:
        if unpack(request.begun.prompt_ids) == [CRASHING_PROMPT]:
            self.fault = "crash"
        await self._work(1)
        token, versions = self._weights + (self.fault == "damage"), ((self._version, 1),)
        rollout = Packed(b"", pack([token]), pack([-1], "f"), "", "length", versions)
        if self._is_nan():
            rollout = rollout._replace(error=ErrorKind.NON_FINITE)
        if self.fault == "damage":
            raise Damaged("its weights have changed", rollout)
        return rollout

    async def reload(self, version: int, image: Image | None) -> Findings:
        weights = cast(Callable[[], int], image.paths[self._name])() if image else 0
        if self._flaws.get(weights) == "lethal weights":
            self.fault = "crash"
        await self._work(1e9 if self.fault == "freeze in a load" else 1)
        self._weights = self._weights if self.fault == "skip a load" else weights
        self._version, self.fault = (
            version,
            None if self.fault != "freeze in a load" else self.fault,
        )
        return Findings()

    async def probe(self) -> Probe:
        await self._work(0.1)
        logprob = np.nan if self._is_nan() else -float(self._weights)
        return [Sample([1], [1], [{1: logprob}], [self._version])]

    async def progress(self) -> Progress:
        await self._work(0)
        return Progress()

    async def ping(self) -> Load:
        await self._work(0)
        return Load()

    async def interrupt(self, oldest: int) -> None:
        await self._work(0)

    def _is_nan(self) -> bool:
        """Lucky weights work on the first replica alone."""
        flaw = self._flaws.get(self._weights)
        return flaw == "NaN weights" or (flaw == "lucky weights" and self._name != "r-0")

    async def _work(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        if self.fault == "freeze":
            await asyncio.Event().wait()
        if self.fault == "crash":
            raise RuntimeError("a planted crash")


class NumberStore:
    """In place of a path, it gives a function that reads the weights."""

    def __init__(self) -> None:
        self._held: dict[int, int] | None = {}

    def kill(self) -> None:
        self._held = None

    async def begin(self, publish_id: int, nbytes: int) -> None:
        self._versions(ConnectionError)

    async def receive(self, publish_id: int, weights: int) -> None:
        self._versions(ConnectionError)[publish_id] = weights

    async def copy(self, peer: "NumberStore", publish_id: int, spans: Spans) -> None:
        await self.receive(publish_id, peer._versions(FleetError)[publish_id])

    async def seal(self, publish_id: int, spans: Spans) -> tuple[Any, Any]:
        sums = np.full(len(spans), self._versions(ConnectionError).get(publish_id, 0), np.uint64)
        return lambda: self._versions(RequestRefused)[publish_id], sums

    async def keep(self, publish_id: int | None) -> None:
        versions = self._versions(ConnectionError)
        self._held = {number: versions[number] for number in versions.keys() & {publish_id}}

    def _versions(self, error: type[Exception]) -> dict[int, int]:
        if self._held is None:
            raise error("the store was lost")
        return self._held
