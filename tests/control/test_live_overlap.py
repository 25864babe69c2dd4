"""What two real replicas go on doing while one of them, or the sender, is held still."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager

import pytest
import ray

from fleet import Fleet, Sampling
from fleet.sync.transports.object_store import ObjectStoreTransport
from jobs import faults
from tests.support.live import eventually, in_workers
from tests.support.models import distance, logprobs_of, save, tiny_model

pytestmark = pytest.mark.engine

CAPACITY, NOISE, SECONDS = 8, 0.05, 60
SAMPLING = Sampling(n=4, max_tokens=8, ignore_eos=True)


def version(seed):
    return tiny_model(seed=seed, intermediate_size=4096)  # of several buckets


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    config = {
        "model": save(version(0), tmp_path_factory.mktemp("llama")),
        "run_dir": tmp_path_factory.mktemp("run"),
        "pools": {"r": {"replicas": 2}},
        "engine": {"max_model_len": 64, "max_num_seqs": CAPACITY},
        "max_staleness": 1,
        "weights": {"rolling": True, "bucket_mib": 1, "deltas": False},
    }
    with Fleet.start(config) as fleet:
        yield fleet


@pytest.fixture
def anyio_backend():
    return "asyncio"  # on the real clock


@pytest.fixture
def gate(tmp_path):
    """Gives a file, and a function for a worker, which makes it and waits until it is removed."""

    def gate(name):
        file = tmp_path / name

        def wait():
            file.touch()
            deadline = time.monotonic() + 2 * SECONDS
            while file.exists() and time.monotonic() < deadline:
                time.sleep(0.02)

        return file, wait

    yield gate
    for file in tmp_path.iterdir():
        file.unlink()


def assert_serves(fleet, model, number, replicas):
    rollouts = fleet.generate([[5, 6, 7]], SAMPLING).rollouts
    assert {(r.replica, r.error) for r in rollouts} == {(name, None) for name in replicas}
    for rollout in rollouts:
        assert rollout.weight_versions == [number] * SAMPLING.max_tokens
        expected = logprobs_of(model, rollout.prompt_ids + rollout.token_ids)
        assert distance(rollout.logprobs, expected[-SAMPLING.max_tokens :]) < NOISE


@pytest.mark.anyio
async def test_a_stalled_replica_holds_up_only_what_it_has_room_for(fleet, gate):
    file, wait = gate("forward")

    def stall_once(model):
        hook = model.model.layers[0].register_forward_pre_hook(lambda *_: hook.remove() or wait())

    async def count(llm):
        return llm.get_num_unfinished_requests()

    in_workers(fleet, "r-0", stall_once)
    prompts = [[token] for token in range(1, 1 + 6 * CAPACITY)]
    stream = fleet.stream(prompts, Sampling(max_tokens=4))
    async with aclosing(stream), asyncio.timeout(SECONDS):
        early = [await anext(stream) for _ in range(5 * CAPACITY)]
        assert ray.get(faults.actor_of(fleet, "r-0").bypass.remote(count)) == CAPACITY
        eventually(file.exists)
        file.unlink()
        late = [pair async for pair in stream]
    assert {(rollout.replica, rollout.error) for _, rollout in early} == {("r-1", None)}
    assert [(rollout.replica, rollout.error) for _, rollout in late] == [("r-0", None)] * CAPACITY


def test_both_serve_while_the_next_version_is_on_its_way(fleet, monkeypatch):
    old, new = version(1), version(2)
    before, post, stored = fleet.publish(old).version, ObjectStoreTransport.send, []

    @contextmanager
    def counted(transport, bucket):
        with post(transport, bucket) as refs:
            yield refs
        stored.append(len(bucket.data))

    def interrupted():
        *most, last = new.state_dict().items()
        yield from most
        assert sum(stored) >= 2 << 20
        assert_serves(fleet, old, before, ["r-0", "r-1"])
        yield last

    monkeypatch.setattr(ObjectStoreTransport, "send", counted)
    assert_serves(fleet, new, fleet.publish(interrupted()).version, ["r-0", "r-1"])


def test_in_a_rolling_reload_each_half_serves_while_the_other_loads(fleet, gate):
    def hold_next_load(replica):
        file, wait = gate(replica)
        faults.edit_next_load(fleet, replica, lambda name, _: name == faults.TENSOR and wait())
        return file

    old, new = version(3), version(4)
    before = fleet.publish(old).version
    first, second = hold_next_load("r-0"), hold_next_load("r-1")
    with ThreadPoolExecutor() as threads:
        publishing = threads.submit(fleet.publish, new)
        eventually(first.exists)
        assert_serves(fleet, old, before, ["r-1"])
        first.unlink()
        eventually(second.exists)
        assert_serves(fleet, version(4), before + 1, ["r-0"])
        second.unlink()
        assert publishing.result(SECONDS).replicas == ["r-0", "r-1"]
    assert_serves(fleet, new, before + 1, ["r-0", "r-1"])
