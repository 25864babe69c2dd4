"""A sender and real stores in one process, with a stand-in for Ray's object store."""

from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fleet.config import load_config
from fleet.sync import sender
from fleet.sync.blocks import Tally
from fleet.sync.buckets import Block, Bucket
from fleet.sync.export import Part
from fleet.sync.layout import Layout
from fleet.sync.manifest import Entry
from fleet.sync.staging import Staging
from fleet.sync.store import WeightStore
from fleet.sync.transports import TransportError
from fleet.sync.transports.directory import DirectoryRef
from fleet.sync.transports.object_store import ObjectStoreTransport

DATA = np.random.default_rng(0).integers(256, size=5 << 20, dtype=np.uint8)
HALF = len(DATA) // 2
LAYOUT = Layout.of({"w": Entry("uint8", 1, DATA.shape)}, [[("w", ((0, HALF),))]])
STORES = {"here": 0, "there": 1}


@pytest.fixture
def config():
    weights = {"transport": "directory", "bucket_mib": 1}
    return load_config({"model": "m", "pools": {"r": {}}, "weights": weights})


@pytest.fixture
def send(monkeypatch, tmp_path, config):
    @contextmanager
    def in_memory(transport, bucket):
        yield dict.fromkeys(transport._nodes, SimpleNamespace(fetch=lambda _: bucket))

    def send(stores=STORES, lose_after=None, base=None, needs=None, senders=1):
        """Returns what was sent, once every store is seen to hold what it needs."""
        nodes, files = {node: WeightStore() for node in stores}, []
        needs = {node: np.array((needs or {}).get(node, [True, True])) for node in stores}
        staging = Staging(2, senders, stores, [([node], mask) for node, mask in needs.items()])
        for node, store in nodes.items():
            if base is not None:
                store.begin(1, len(base))
                store.write(1, Bucket.of([Block(np.array([(0, len(base))]), base)]))
                paths = {**staging.base_paths, node: store.seal(1, LAYOUT.spans)[0]}
                staging = staging._replace(base=1, base_bytes=len(base), base_paths=paths)
            store.begin(2, len(DATA))

        def deliver(refs):
            def wait():
                for node, ref in refs.items():
                    if isinstance(ref, DirectoryRef):
                        files.append(ref.file)
                        if lose_after is not None and len(files) > lose_after:
                            raise TransportError("planted")
                    nodes[node].receive(2, ref)
                return len(refs)

            return wait

        parts, tally = [Part.all_of("w", torch.from_numpy(DATA))], Tally(LAYOUT, {})
        sent = ours.send(staging, LAYOUT, parts, tally, deliver)
        for node, store in nodes.items():
            assert (store.seal(2, LAYOUT.spans)[1] == tally.finish())[needs[node]].all()
        assert not any(file.exists() for file in files)
        return sent

    monkeypatch.setattr(ObjectStoreTransport, "send", in_memory)
    ours = sender.Sender(SimpleNamespace(config=config, device="cuda"), tmp_path, "here")
    return send


def test_a_transport_is_used_only_to_reach_another_node(send):
    assert (send().transport, send({"here": 0}).transport) == ("directory", "object_store")


@pytest.mark.parametrize(("deltas", "own"), [(True, len(DATA)), (False, 0)])
def test_a_node_gets_what_it_needs_and_the_senders_own_the_next_base(send, config, deltas, own):
    config.weights.deltas = deltas
    needs = {"here": [False, False], "there": [True, False], "yonder": [False, True]}
    sent = send(STORES | {"yonder": 2}, needs=needs)
    assert [sent.received[node] for node in needs] == [own, HALF, HALF]
    assert sent.read == sent.bytes == len(DATA)


@pytest.mark.parametrize("lose_after", [0, 2, 4])
def test_what_a_transport_lost_is_sent_again_and_it_rests_until_the_stores_change(send, lose_after):
    sent = send(lose_after=lose_after)
    assert (sent.transport, sent.failure, sent.bytes) == ("directory", "planted", len(DATA))
    assert send().transport == "object_store"
    assert send(STORES | {"there": 2}).transport == "directory"


def test_deltas_that_a_transport_lost_are_sent_again_as_deltas(send):
    base = DATA.copy()
    base[::100] += 1
    sent = send(lose_after=0, base=base)
    assert (sent.failure, sent.bytes < len(DATA) / 20) == ("planted", True)


@pytest.fixture
def nccl(config, monkeypatch):
    """A stand-in for it, on a pretended GPU. It flips `flips` in all that it carries."""

    class Nccl:
        flips, carried = 0, 0

        def __init__(self, nodes, host, seconds, *, nccl):
            assert nccl
            self.nodes = nodes

        @contextmanager
        def send(self, bucket):
            Nccl.carried += 1
            arrived = bucket._replace(data=np.asarray(bucket.data) ^ np.uint8(Nccl.flips))
            yield dict.fromkeys(self.nodes, SimpleNamespace(fetch=lambda _: arrived))

        def close(self):
            pass

    config.weights.transport = "auto"
    monkeypatch.setattr(sender, "CollectiveTransport", Nccl)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    return Nccl


def test_on_a_gpu_auto_takes_nccl_after_one_self_test(send, nccl):
    assert (send().transport, nccl.carried) == ("nccl", 1 + 5)
    assert (send().failure, nccl.carried) == (None, 1 + 5 + 5)
    assert send(senders=sender.MOST_NCCL_SENDERS + 1).transport == "object_store"


def test_a_fast_path_that_fails_its_self_test_carries_no_weights(send, nccl):
    nccl.flips = 1
    sent = send()
    assert (sent.transport, "self-test" in sent.failure, nccl.carried) == ("nccl", True, 1)


def test_a_bucket_is_made_and_sent_while_earlier_ones_are_written():
    def buckets():
        for number in range(5):
            log.append(f"make {number}")
            yield {"there"}, number

    @contextmanager
    def send(number):
        log.append(f"send {number}")
        yield {"there": number}

    def deliver(refs):
        return lambda: log.append(f"written {refs['there']}") or 1

    log = []
    sender._pipe(buckets(), lambda _, it: [(SimpleNamespace(send=send), it)], deliver, deque())
    assert log[:7] == ["make 0", "send 0", "make 1", "send 1", "make 2", "written 0", "send 2"]
