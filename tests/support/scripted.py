"""A coordinator over scripted replicas and real weight stores, without Ray.

A version's weights are one byte. A scripted replica shows the byte that it really holds in its
tokens and in its canary.
"""

import asyncio
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fleet import ErrorKind, FleetError, PublishRejected, Rollout, Sampling
from fleet.config import dump_config, load_config
from fleet.control.calls import Call
from fleet.control.coordinator import Coordinator
from fleet.engine.canary import Sample
from fleet.engine.protocol import INTERRUPTED, EngineInfo, Findings, Progress, Rank, WeightsDamaged
from fleet.errors import RequestRefused
from fleet.packed import Packed, pack, unpack
from fleet.runs.records import read_events, read_steps
from fleet.runs.writer import RunWriter
from fleet.sync.adapter import factor_names, manifest_of
from fleet.sync.buckets import Block, Bucket
from fleet.sync.checksum import checksums
from fleet.sync.manifest import Entry
from fleet.sync.staging import Origin, Sent
from fleet.sync.store import WeightStore

MANIFEST = {"w": Entry("uint8", 1, (1,))}
MAX_MODEL_LEN = 16
POISON = 255
"""Weights that give NaN on every replica."""
LETHAL = 254
"""Weights that crash every engine."""
START_SECONDS = 30


async def hang(*_):
    await asyncio.Event().wait()


async def crash(*_):
    await asyncio.sleep(0.1)
    raise RuntimeError("planted crash")


def bucket_of(weights):
    return Bucket.of([Block(np.array([[0, 1]]), np.array([weights], np.uint8))])


def ref_of(weights):
    return SimpleNamespace(fetch=lambda _: bucket_of(weights))


def sums_of(weights):
    data = bucket_of(weights).data
    return checksums([data.ctypes.data], 1, 0)


class ScriptedReplica:
    """Replace a method to plant a fault."""

    CALLS = ("generate", "interrupt", "score", "reload", "sleep", "probe", "ping", "progress")

    def __init__(self, node):
        self.node = node
        self.version = self.weights = 0
        self.skips = 0
        """Reloads that will report success and change nothing."""
        self.damage = None
        """What its live checks find, until its next load."""
        self.loads = []
        self.findings = Findings()
        self.requests = []
        self.in_flight = self.most_in_flight = 0
        self.unblocked = asyncio.Event()
        self.unblocked.set()
        self.stopped = self.asleep = False
        self.token_seconds, self.tokens, self.capacity = 0.5, 2, 4
        self._interruptions = {}

    def fail(self, how):
        vars(self).update(dict.fromkeys(self.CALLS, how))

    @property
    def logprob(self):
        return float("nan") if self.weights == POISON else -1.0 - self.weights

    async def start(self, lora_rank):
        self.lora_rank = lora_rank
        await asyncio.sleep(START_SECONDS)
        ranks = (Rank(self.node, 0),)
        return EngineInfo(
            1, ranks, "127.0.0.1", MAX_MODEL_LEN, self.capacity, self.findings, ("q_proj",)
        )

    async def shares(self):
        return {0: [("w", ((0, 1),))]}

    async def generate(self, request):
        self.requests.append(request)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        begun, interrupted, new = request.begun, asyncio.Event(), 0
        self._interruptions[interrupted] = [*begun.weight_versions, self.version][0]
        try:
            while (left := self.tokens - len(begun.token_ids) - new) and not interrupted.is_set():
                await asyncio.sleep(self.token_seconds)
                new += 1
            await self.unblocked.wait()
        finally:
            self.in_flight -= 1
            del self._interruptions[interrupted]
        rollout = replace(
            begun,
            token_ids=begun.token_ids + [self.weights] * new,
            logprobs=begun.logprobs + [self.logprob] * new,
            finish_reason=INTERRUPTED if left else "length",
            weight_versions=begun.weight_versions + [self.version] * new,
            error=ErrorKind.NON_FINITE if self.weights == POISON else None,
        )
        return self._checked(rollout)

    def _checked(self, result):
        if self.damage:
            raise WeightsDamaged(self.damage, result)
        return result

    async def interrupt(self, oldest):
        for interrupted, first in self._interruptions.items():
            if first >= oldest:
                interrupted.set()

    async def score(self, token_ids):
        return self._checked([self.logprob] * (len(token_ids) - 1))

    async def reload(self, version, image):
        if image and not Path(image.paths[self.node]).exists():
            raise RequestRefused("its node's weight store was lost")
        weights = Path(image.paths[self.node]).read_bytes()[0] if image else 0
        weights = 200 if image and image.scrambled else weights
        self.loads.append(weights)
        await (crash() if weights == LETHAL else asyncio.sleep(1))
        self.version, self.damage, self.asleep = version, None, False
        if self.skips:
            self.skips -= 1
        else:
            self.weights = weights
        return self.findings

    async def sleep(self):
        await asyncio.sleep(1)
        self.weights, self.asleep = POISON, True

    async def probe(self):
        await asyncio.sleep(0.1)
        return [Sample([1], [7, 7], [{7: self.logprob}] * 2, [self.version] * 2)]

    async def progress(self):
        return Progress()

    async def ping(self):
        pass


class Packing:
    """A scripted replica as an engine. The scripts themselves deal in lists."""

    def __init__(self, replica):
        self._replica = replica

    def __getattr__(self, name):
        return getattr(self._replica, name)

    async def generate(self, request):
        work = self._replica.generate(replace(request, begun=request.begun.unpack()))
        return await self._packed(work, Packed.of)

    async def score(self, sequence):
        scoring = self._replica.score(unpack(sequence.prompt_ids))
        return await self._packed(scoring, lambda scores: pack(scores, "f"))

    async def _packed(self, work, packed):
        try:
            return packed(await work)
        except WeightsDamaged as damage:
            raise WeightsDamaged(str(damage), packed(damage.result)) from None


class LocalStore:
    def __init__(self, folder):
        self.store, self.killed = WeightStore(folder), False

    def __getattr__(self, name):
        async def call(*args):
            await asyncio.sleep(0.1)
            return getattr(self.store, name)(*args)

        return call

    async def ping(self):
        pass

    async def copy(self, peer, publish_id, spans):
        await self.write(publish_id, await peer.read(publish_id, spans))

    def kill(self):
        self.store.keep(None)
        self.begin = self.write = self.receive = self.read = self.seal = self.keep = crash
        self.killed = True


class ScriptedHardware:
    """Each replica is on a node of its own, which has its name."""

    def __init__(self, config):
        self.replicas, self.stores = {}, {}
        self.prepare = lambda name, replica: None
        self._config = config

    def nodes(self):
        pools = self._config.pools
        return {f"{name}-{index}" for name in pools for index in range(pools[name].replicas)}

    async def reserve(self, pool, replicas):
        await asyncio.sleep(1)

    def launch(self, pool, replica, restarts):
        if replica in self.replicas:
            self.replicas[replica].stopped = True
        self.replicas[replica] = ScriptedReplica(node=replica)
        self.prepare(replica, self.replicas[replica])
        return Packing(self.replicas[replica])

    async def release(self, replica, *, gently):
        if replica in self.replicas:
            self.replicas[replica].stopped = True

    def open_store(self, node):
        self.stores[node] = LocalStore(self._config.weights.store_dir)
        return self.stores[node]


@cache
def _config(overrides):
    """Loading and dumping one takes longer than most tests of the control plane."""
    config = load_config({"model": "m", "pools": {"r": {"replicas": 2}}}, overrides)
    return config, dump_config(config)


class Rig:
    def __init__(self, folder, *overrides):
        self.folder = folder
        config, saved = deepcopy(_config(tuple(o for o in overrides if o != "resume=true")))
        config.run_dir, config.resume = str(folder), "resume=true" in overrides
        self.hardware = ScriptedHardware(config)
        self.run = RunWriter(folder, saved, resume=config.resume)
        self.coordinator = Coordinator(config, self.hardware, self.run, nbytes=1)
        self.publisher = self.coordinator.publisher

    @property
    def version(self):
        return self.coordinator.status().version

    @property
    def replicas(self):
        return list(self.hardware.replicas.values())

    def stream(self, prompts=([1],), pool=None, tag="train", **sampling):
        given = [one if isinstance(one, Rollout) else Rollout(prompt_ids=one) for one in prompts]
        call = Call([*map(Packed.of, given)], Sampling(**sampling), pool, tag)
        return self.coordinator.calls.generate(call)

    async def generate(self, prompts=([1],), pool=None, tag="train", n=1, **sampling):
        stream = self.stream(prompts, pool, tag, n=n, **sampling)
        done = sorted([pair async for finished in stream for pair in finished])
        ids = [[] if isinstance(one, Rollout) else one for one in prompts]
        return [rollout.unpack(ids[place // n]) for place, rollout in done]

    async def score(self, sequences, pool=None):
        packed = [Packed(pack(sequence)) for sequence in sequences]
        version, scores = await self.coordinator.calls.score(packed, pool)
        return version, [unpack(row, "f") for row in scores]

    async def publish(self, weights=None, *, trainer=None, noise=0.01, adapter=None):
        """`trainer` is the weights that the reference holds, if there is one."""
        weights = self.version + 1 if weights is None else weights
        publish_id = await self.begin(trainer is not None, adapter)
        try:
            await self.write(publish_id, weights)
            committing = asyncio.create_task(self.commit(publish_id, weights))
            while request := await self.publisher.next_to_score(publish_id):
                logprob = -1.0 - trainer - noise * request.jittered
                self.publisher.scored(publish_id, [[logprob] * 2] * len(request.sequences))
            return await committing
        except PublishRejected as rejection:
            await self.publisher.reject(publish_id, str(rejection))
            raise

    async def begin(self, has_reference=False, adapter=None):
        """`adapter` is a module and its rank. Its factors have no values."""
        module, rank = adapter or (None, 0)
        shapes = dict(zip(factor_names(module), [(rank, 0), (0, rank)], strict=True))
        await self.publisher.lay_out(MANIFEST)
        factors = manifest_of(shapes if adapter else {})
        self.staging = await self.publisher.begin(factors, has_reference, [Origin("r-0")])
        return self.staging.publish_id

    async def write(self, publish_id, weights):
        await self.publisher.write(publish_id, dict.fromkeys(self.hardware.stores, ref_of(weights)))

    async def commit(self, publish_id, weights):
        return await self.publisher.commit(publish_id, sums_of(weights), [Sent()])

    async def close(self):
        await self.coordinator.close()
        for store in self.hardware.stores.values():
            store.kill()

    def states(self):
        return [replica.state for replica in self.coordinator.status().replicas]

    def restarts(self):
        return [replica.restarts for replica in self.coordinator.status().replicas]

    def steps(self):
        return read_steps(self.folder)

    def events(self, kind):
        with suppress(FleetError):
            self.run.flush()
        return [event for event in read_events(self.folder) if event["event"] == kind]

    def failed_checks(self):
        return [(event["replica"], event["check"]) for event in self.events("check_failed")]


async def settle():
    """Long enough for any restart."""
    await asyncio.sleep(5 * START_SECONDS)
