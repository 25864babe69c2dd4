import asyncio

import pytest

from fleet import PublishRejected
from fleet.engine.protocol import Findings
from fleet.sync.staging import Origin
from tests.support.scripted import crash, settle

pytestmark = pytest.mark.anyio

Q_PROJ = "model.layers.0.self_attn.q_proj"


def ranks(rig):
    return [replica.lora_rank for replica in rig.replicas]


async def test_the_first_adapter_restarts_each_replica_once_and_loses_no_request(start):
    rig = await start("recovery.max_restarts=0")
    waiting = asyncio.create_task(rig.generate(n=100))
    for _ in range(2):
        assert (await rig.publish(adapter=(Q_PROJ, 16))).replicas == ["r-0", "r-1"]
    assert (rig.restarts(), ranks(rig)) == ([1, 1], [16, 16])
    assert {rollout.error for rollout in await waiting} == {None}
    assert not any(step["retried"] for step in rig.steps())
    assert [event["planned"] for event in rig.events("replica_restarting")] == [True] * 2


async def test_prepared_replicas_restart_only_for_a_larger_rank(start):
    rig = await start("lora.rank=16")
    await rig.publish(adapter=(Q_PROJ, 8))
    assert (rig.restarts(), ranks(rig)) == ([0, 0], [16, 16])
    await rig.publish(adapter=(Q_PROJ, 32))
    assert (rig.restarts(), ranks(rig)) == ([1, 1], [32, 32])


async def test_a_replica_that_comes_later_has_room_too(start):
    rig = await start("recovery.max_restarts=1")
    await rig.publish(9, adapter=(Q_PROJ, 16))
    rig.replicas[0].fail(crash)
    await rig.coordinator.scale(3, None)
    await settle()
    assert (rig.states(), rig.restarts(), ranks(rig)) == (["serving"] * 3, [2, 1, 0], [16] * 3)


async def test_a_module_that_vllm_cannot_adapt_is_refused_before_any_restart(rig):
    with pytest.raises(PublishRejected, match=r"cannot adapt model\.norm\. It can adapt: q_proj"):
        await rig.publish(adapter=("model.norm", 16))
    assert rig.restarts() == [0, 0]


def failing_with_lora(times):
    def prepare(name, replica):
        start = replica.start
        replica.start = lambda rank: (crash if rank and next(times) else start)(rank)

    return prepare


async def test_engines_that_cannot_start_with_lora_go_back_to_the_last_version(start):
    rig = await start("recovery.max_restarts=0", prepare=failing_with_lora(iter([True] * 100)))
    await rig.publish(7)
    for _ in range(2):
        with pytest.raises(PublishRejected, match=r"did not start with LoRA.*planted crash"):
            await rig.publish(9, adapter=(Q_PROJ, 16))
    assert {tuple(rollout.token_ids) for rollout in await rig.generate(n=20)} == {(7, 7)}
    assert (rig.states(), ranks(rig)) == (["serving"] * 2, [0, 0])


async def test_no_replica_serves_an_adapter_where_the_proof_fails_with_lora(start):
    def prepare(name, replica):
        start = replica.start

        async def proving(rank):
            replica.findings = Findings(faults={"reload": "it differs"} if rank else {})
            return await start(rank)

        replica.start = proving

    rig = await start(prepare=prepare)
    with pytest.raises(PublishRejected, match="failed the reload: it differs"):
        await rig.publish(adapter=(Q_PROJ, 16))
    assert ranks(rig) == [0, 0]


async def test_one_start_that_fails_by_chance_does_not_cost_the_publish(start):
    rig = await start(prepare=failing_with_lora(iter([True, *[False] * 100])))
    assert (await rig.publish(adapter=(Q_PROJ, 16))).replicas == ["r-0", "r-1"]
    assert ranks(rig) == [16, 16]


async def test_the_ranks_of_a_trainer_must_agree_on_adapter_only(rig):
    await rig.publish()
    with pytest.raises(PublishRejected, match="ranks differ in adapter_only"):
        await rig.publisher.begin({}, False, [Origin("r-0", 1, True), Origin("r-0", 2)])
