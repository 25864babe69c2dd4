"""Between threads, on loopback. tests/cluster has them between hosts."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fleet.sync.buckets import Block, Bucket
from fleet.sync.transports import Receiver, TransportError
from fleet.sync.transports.collective import CollectiveRef, CollectiveTransport, Rendezvous
from fleet.sync.transports.directory import DirectoryTransport

NODES = ["a", "b"]
BUCKETS = [
    Bucket.of([Block(np.array([(64, 3), (0, 2)]), np.arange(5, dtype=np.uint8))]),
    Bucket.of([Block(np.array([(1 << 41, 9000)]), np.frombuffer(b"delta", np.uint8), 2)] * 2, 7),
]


def carry(transport, bucket, receivers):
    with ThreadPoolExecutor() as threads, transport.send(bucket) as refs:
        received = list(threads.map(lambda node: refs[node].fetch(receivers[node]), receivers))
    return [(one.header.tolist(), one.data.tobytes()) for one in received]


@pytest.mark.parametrize("kind", ["collective", "directory"])
def test_every_node_gets_each_bucket_also_from_a_second_sender(kind, tmp_path):
    receivers = {node: Receiver() for node in NODES}
    for _ in range(2):
        transport = DirectoryTransport(NODES, tmp_path)
        if kind == "collective":
            transport = CollectiveTransport(NODES, "127.0.0.1", 30, nccl=False)
        for bucket in BUCKETS:
            expected = bucket.header.tolist(), bucket.data.tobytes()
            assert carry(transport, bucket, receivers) == [expected] * 2
        transport.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.timeout(30)
def test_stores_may_take_two_senders_broadcasts_in_opposite_orders():
    receivers = {node: Receiver() for node in NODES}
    first, second = (CollectiveTransport(NODES, "127.0.0.1", 10, nccl=False) for _ in range(2))
    with (
        ThreadPoolExecutor(4) as threads,
        first.send(BUCKETS[0]) as a,
        second.send(BUCKETS[1]) as b,
    ):
        order = [(a, "a"), (b, "b"), (b, "a"), (a, "b")]
        got = threads.map(lambda call: call[0][call[1]].fetch(receivers[call[1]]).base, order)
        assert list(got) == [0, 7, 7, 0]
    first.close()
    second.close()


@pytest.mark.timeout(30)
def test_a_broadcast_is_abandoned_when_a_member_stops_taking_part():
    receivers = {node: Receiver() for node in NODES}
    transport = CollectiveTransport(NODES, "127.0.0.1", 1, nccl=False)
    carry(transport, BUCKETS[0], receivers)
    with pytest.raises(TransportError, match="the broadcast failed"):
        carry(transport, BUCKETS[0], {"a": receivers["a"]})
    transport.close()


@pytest.mark.timeout(10)
def test_a_rendezvous_that_cannot_be_reached_is_given_up_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        ref = CollectiveRef(Rendezvous("id", *deaf.getsockname(), 2, False, 60), 1)
        with pytest.raises(TransportError, match="refused"):
            ref.fetch(Receiver())


def test_a_folder_that_a_node_cannot_see_is_named(tmp_path):
    with DirectoryTransport(NODES, tmp_path).send(BUCKETS[0]) as refs:
        refs["a"].file.unlink()
        with pytest.raises(TransportError, match=f"cannot share {tmp_path}"):
            refs["a"].fetch(Receiver())
