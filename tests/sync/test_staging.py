"""Real stores of nodes that each hold one rank of a replica. tests/control has whole replicas."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

from fleet import PublishRejected
from fleet.bench.virtual_time import VirtualLoop
from fleet.sync.buckets import Block, Bucket
from fleet.sync.checksum import checksums
from fleet.sync.layout import Need, Shares
from fleet.sync.manifest import Entry
from fleet.sync.staging import Origin, StoredWeights, Stores
from tests.support.scripted import LocalStore

pytestmark = pytest.mark.anyio

MANIFEST = {name: Entry("uint8", 1, (16,)) for name in "vw"}
NEEDS = {"a": Need([0]), "b": Need([1])}
TRAINER = [Origin("t", shards=1), Origin("t", shards=2)]


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualLoop}


class Cluster:
    async def start(self):
        self.nodes, self.failures, self.current, self.ids = {}, [], None, iter(range(1, 99))
        (shares := Shares()).add({r: [(n, ((8 * r, 8 * r + 8),)) for n in "vw"] for r in (0, 1)})
        self.layout = await shares.lay_out(MANIFEST)
        run = SimpleNamespace(event=lambda _, node, reason: self.failures.append((node, reason)))
        self.stores = Stores(self.open, shares, run, 10, 10)
        return self

    def open(self, node):
        self.nodes[node] = LocalStore(None)
        return self.nodes[node]

    async def publish(self, origins=TRAINER, lose=None):
        """Every byte is the publish's id. Returns whether deltas were offered."""
        weights = StoredWeights(next(self.ids), self.layout, origins)
        staging = await self.stores.begin(weights, NEEDS, self.current, deltas=True)
        data, (offsets, sizes) = np.full(32, weights.publish_id, np.uint8), self.layout.spans.T
        weights.sums = checksums(data.ctypes.data + offsets, sizes, offsets)
        for nodes, mask in staging.needs:
            for cell in (
                np.flatnonzero(mask) if lose is None else set(np.flatnonzero(mask)) - {lose}
            ):
                bucket = Bucket.of([Block(self.layout.spans[[cell]], data[:8])])
                refs = dict.fromkeys(nodes, SimpleNamespace(fetch=lambda _, bucket=bucket: bucket))
                await self.stores.write(weights, refs, 10)
        self.paths = await self.stores.seal(weights, NEEDS)
        if self.paths.keys() >= NEEDS.keys():
            self.current = weights
        await self.stores.keep(self.current)
        return bool(staging.base_paths)


def image(held):
    return np.fromfile(held.path, np.uint8).tolist()


@pytest.fixture
async def cluster():
    return await Cluster().start()


async def test_each_node_holds_its_own_ranks_share_and_a_joiner_copies_from_several(cluster):
    await cluster.publish()
    assert (image(cluster.paths["a"]), image(cluster.paths["b"])) == (
        [1] * 16 + [0] * 16,
        [0] * 16 + [1] * 16,
    )
    paths = await cluster.stores.images(cluster.current, {"new": Need([0, 1]), "a": Need([0, 1])})
    assert [image(path) for path in paths.values()] == [[1] * 32] * 2
    assert cluster.failures == []


async def test_a_cell_that_no_store_has_is_named_and_the_version_in_service_survives(cluster):
    await cluster.publish()
    await cluster.publish(lose=3)
    assert "b" not in cluster.paths and cluster.failures[0][0] == "b"
    assert "the bytes of w differ" in cluster.failures[0][1]
    paths = await cluster.stores.images(cluster.current, NEEDS)
    assert [sum(image(path)) for path in paths.values()] == [16, 16]


async def test_an_image_that_was_damaged_in_its_store_is_mended_from_another(cluster):
    await cluster.publish([Origin("t")])
    with open(cluster.paths["a"].path, "r+b") as file:
        os.pwrite(file.fileno(), b"!", 9)
    paths = await cluster.stores.images(cluster.current, NEEDS)
    assert (image(paths["a"])[:16], [node for node, _ in cluster.failures]) == ([1] * 16, ["a"])


async def test_a_sharded_trainer_gets_deltas_only_while_its_node_holds_its_shards(cluster):
    resharded = TRAINER[::-1]
    assert [await cluster.publish(origins) for origins in (TRAINER, TRAINER, resharded)] == [
        False,
        True,
        False,
    ]
    assert await cluster.publish(resharded, lose=0)
    assert [await cluster.publish(resharded) for _ in range(2)] == [False, True]
    cluster.nodes["t"].kill()
    assert [await cluster.publish(resharded) for _ in range(2)] == [False, True]


async def test_a_version_is_held_only_while_all_of_its_shares_are(cluster):
    await cluster.publish()
    assert cluster.stores.holds(cluster.current, NEEDS)
    cluster.nodes["b"].kill()
    await cluster.stores.keep(cluster.current)
    assert not cluster.stores.holds(cluster.current, NEEDS)


async def test_a_node_that_only_sends_cannot_carry_a_publish(cluster):
    async def lose(*_):
        pass

    await cluster.publish()
    cluster.nodes["a"].receive = cluster.nodes["b"].receive = lose
    with pytest.raises(PublishRejected, match=r"no node took the weights: .* the bytes of v"):
        await cluster.publish()
