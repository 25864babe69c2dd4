"""When the control plane asks for a reload to be proven. tests/test_adapters.py has real proofs."""

import pytest

from fleet import FleetError, PublishRejected
from fleet.engine.protocol import Findings
from tests.support.scripted import crash

pytestmark = pytest.mark.anyio


async def test_a_failed_proof_stops_the_start(start):
    def prepare(name, replica):
        replica.findings = Findings(faults={"reload": "it differs"} if name == "r-0" else {})

    with pytest.raises(FleetError, match="r-0: version 0 failed the reload: it differs"):
        await start(prepare=prepare)


def spoil(replica, loads):
    reload = replica.reload

    async def wrongly(*arguments):
        findings = await reload(*arguments)
        replica.weights += 50 * next(loads, 0)
        return findings

    replica.reload = wrongly


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("wrong_loads", [1, 1000])
async def test_a_wrong_load_that_every_replica_shares_is_rejected(start, replicas, wrong_loads):
    rig = await start(f"pools.r.replicas={replicas}")
    await rig.publish(7)
    for replica in rig.replicas:
        spoil(replica, iter([1] * wrong_loads))
    with pytest.raises(PublishRejected, match="failed the reload"):
        await rig.publish(9)
    assert {tuple(rollout.token_ids) for rollout in await rig.generate(n=20)} == {(7, 7)}


@pytest.mark.parametrize("earlier", [[], [7]])
async def test_loads_that_change_nothing_on_any_replica_are_rejected(rig, earlier):
    for weights in earlier:
        await rig.publish(weights)
    for replica in rig.replicas:
        replica.skips = 1000
    with pytest.raises(PublishRejected, match="did not change its output"):
        await rig.publish(90)


async def test_the_checkpoints_own_weights_pass(rig):
    assert (await rig.publish(0)).replicas == ["r-0", "r-1"]
    assert [replica.loads for replica in rig.replicas] == [[0, 200, 0], [0]]


async def test_only_a_jump_that_no_trainer_vouches_for_costs_more_loads(rig):
    await rig.publish(7, trainer=7)
    await rig.publish(7)
    await rig.publish(9)
    assert [replica.loads for replica in rig.replicas] == [[7, 7, 9, 7, 9], [7, 7, 9]]


async def test_another_replica_proves_it_if_the_first_is_lost(rig):
    reload = rig.replicas[0].reload
    rig.replicas[0].reload = lambda version, image: (reload if image else crash)(version, image)
    assert ((await rig.publish(9)).replicas, rig.replicas[1].loads) == (["r-1"], [9, 0, 9])
