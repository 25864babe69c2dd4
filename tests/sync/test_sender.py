"""A sender and real stores in one process, with a stand-in for Ray's object store."""

from collections import deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from fleet.config import load_config
from fleet.sync import sender
from fleet.sync.buckets import Bucket
from fleet.sync.digests import digest, fingerprint
from fleet.sync.manifest import Entry
from fleet.sync.staging import Staging
from fleet.sync.store import WeightStore
from fleet.sync.transports import TransportError
from fleet.sync.transports.directory import DirectoryRef

DATA = np.random.default_rng(0).integers(256, size=5 << 20, dtype=np.uint8)
MANIFEST = {"w": Entry("uint8", (), 0, len(DATA))}
STORES = {"here": 0, "there": 1}


@pytest.fixture
def send(monkeypatch, tmp_path):
    @contextmanager
    def in_memory(transport, bucket):
        yield dict.fromkeys(transport._nodes, SimpleNamespace(fetch=lambda _: bucket))

    def send(stores=STORES, lose_after=None, base=None):
        """Returns what was sent, once every store is seen to hold the whole."""
        nodes, files = {node: WeightStore() for node in stores}, []
        staging = Staging(1, "here", stores)
        for store in nodes.values():
            if base is not None:
                store.begin(0, len(base))
                store.write(0, Bucket([(0, len(base))], base))
                path = store.verify(0, MANIFEST, digests := {"w": digest(base)})
                staging = staging._replace(base=fingerprint(digests), base_path=path)
            store.begin(1, len(DATA))

        def deliver(refs):
            def wait():
                for node, ref in refs.items():
                    if isinstance(ref, DirectoryRef):
                        files.append(ref.file)
                        if lose_after is not None and len(files) > lose_after:
                            raise TransportError("planted")
                    nodes[node].receive(1, ref)
                return len(refs)

            return wait

        sent = ours.send(staging, [(0, DATA)], deliver)
        for store in nodes.values():
            store.verify(1, MANIFEST, {"w": digest(DATA)})
        assert not any(file.exists() for file in files)
        return sent

    monkeypatch.setattr(sender.ObjectStoreTransport, "send", in_memory)
    weights = {"transport": "directory", "bucket_mib": 1}
    config = load_config({"model": "m", "pools": {"r": {}}, "weights": weights})
    ours = sender.Sender(SimpleNamespace(config=config), tmp_path)
    return send


def test_a_transport_is_used_only_to_reach_another_node(send):
    assert (send().transport, send({"here": 0}).transport) == ("directory", "object_store")


@pytest.mark.parametrize("lose_after", [0, 2, 4])
def test_what_a_transport_lost_is_sent_again_and_it_rests_until_the_stores_change(send, lose_after):
    sent = send(lose_after=lose_after)
    assert (sent.failure, sent.bytes) == ("planted", len(DATA))
    assert send().transport == "object_store"
    assert send(STORES | {"there": 2}).transport == "directory"


def test_deltas_that_a_transport_lost_are_sent_again_as_deltas(send):
    base = DATA.copy()
    base[::100] += 1
    sent = send(lose_after=2, base=base)
    assert (sent.failure, sent.bytes < len(DATA) / 20) == ("planted", True)


def test_a_bucket_is_made_and_sent_while_earlier_ones_are_written():
    def buckets():
        for number in range(5):
            log.append(f"make {number}")
            yield number

    @contextmanager
    def send(number):
        log.append(f"send {number}")
        yield {"there": number}

    def deliver(refs):
        return lambda: log.append(f"written {refs['there']}") or 1

    log = []
    sender._pipe(buckets(), [SimpleNamespace(send=send)], deliver, deque())
    assert log[:7] == ["make 0", "send 0", "make 1", "send 1", "make 2", "written 0", "send 2"]
