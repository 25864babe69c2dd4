"""A coordinator over scripted replicas and real weight stores, without Ray."""

import asyncio

import numpy as np

from fleet import ReplicaStatus, Rollout, Sampling
from fleet.config import load_config
from fleet.control.coordinator import Coordinator
from fleet.control.roster import Member
from fleet.engine.protocol import EngineInfo, Findings
from fleet.runs.reader import read_events, read_steps
from fleet.runs.writer import RunWriter
from fleet.weights.buckets import Bucket
from fleet.weights.manifest import lay_out
from fleet.weights.store import WeightStore

MANIFEST = lay_out([("w", "uint8", 1, (4,))])
BUCKET = Bucket([(0, 4)], np.arange(4, dtype=np.uint8))
MAX_MODEL_LEN = 16


async def hang(*_):
    await asyncio.Event().wait()


async def crash(*_):
    raise RuntimeError("planted crash")


class ScriptedReplica:
    """Replace a method to plant a fault."""

    def __init__(self):
        self.version = 0
        self.findings = Findings()
        self.requests = []
        self.in_flight = self.most_in_flight = 0
        self.unblocked = asyncio.Event()
        self.unblocked.set()
        self.stopped = False

    async def start(self):
        return EngineInfo(1, "127.0.0.1", MAX_MODEL_LEN, self.findings)

    async def generate(self, request):
        self.requests.append(request)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        await asyncio.sleep(0)
        await self.unblocked.wait()
        self.in_flight -= 1
        return Rollout(
            prompt_ids=request.prompt_ids,
            token_ids=[7, 8],
            logprobs=[-1.0, -2.0],
            finish_reason="length",
            weight_versions=[self.version] * 2,
        )

    async def score(self, token_ids):
        return [-1.0] * (len(token_ids) - 1)

    async def reload(self, version, image, manifest):
        assert not self.in_flight
        await asyncio.sleep(0)
        self.version = version
        return self.findings

    async def stop(self):
        self.stopped = True


class LocalStore:
    def __init__(self):
        self._store = WeightStore()

    def __getattr__(self, name):
        async def call(*args):
            return getattr(self._store, name)(*args)

        return call


class Rig:
    """Each replica is on a node of its own."""

    def __init__(self, folder, *overrides, capacity=4):
        self.folder = folder
        config = load_config({"model": "m", "pools": {"r": {"replicas": 2}}}, overrides)
        members = [
            Member(
                ReplicaStatus(name=f"{name}-{index}", pool=name, profile=pool.profile),
                ScriptedReplica(),
                LocalStore(),
                capacity,
            )
            for name, pool in config.pools.items()
            for index in range(pool.replicas)
        ]
        self.replicas = [member.replica for member in members]
        self.stores = [member.store for member in members]
        run = RunWriter(folder, "", [member.name for member in members])
        self.coordinator = Coordinator(config, members, run)
        self.publisher = self.coordinator.publisher

    async def generate(self, prompts=([1],), pool=None, tag="train", **sampling):
        return (await self.coordinator.generate(prompts, Sampling(**sampling), pool, tag)).rollouts

    async def publish(self):
        ticket = await self.publisher.begin(MANIFEST)
        await self.publisher.write(ticket, BUCKET)
        return await self.publisher.commit(ticket)

    def states(self):
        return [replica.state for replica in self.coordinator.status().replicas]

    def steps(self):
        return read_steps(self.folder)

    def events(self, kind):
        return [event for event in read_events(self.folder) if event["event"] == kind]


async def settle():
    """Let every task that can run do so."""
    for _ in range(100):
        await asyncio.sleep(0)
