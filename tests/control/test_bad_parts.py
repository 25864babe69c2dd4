"""One bad replica, prompt, trainer or store must not stop the rest."""

import asyncio
from collections import Counter

import pyarrow.parquet as pq
import pytest

from fleet import ErrorKind, FleetError, PublishRejected, Rollout
from fleet.bench import simulation
from fleet.engine.protocol import Converted, Findings, Progress
from tests.support.scripted import LETHAL, POISON, crash, hang, settle

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60)]

CRASHING = [13]


def now():
    return asyncio.get_running_loop().time()


async def tokens(rig, n=40):
    return {(r.replica, r.error, *r.token_ids) for r in await rig.generate(n=n)}


def only_on(*lucky, otherwise):
    """The weights 9 work on these replicas alone, however often the others restart."""

    def prepare(name, replica):
        reload = replica.reload

        async def load(*arguments):
            findings = await reload(*arguments)
            if replica.weights == 9 and name not in lucky:
                replica.weights = await crash() if otherwise == LETHAL else otherwise
            return findings

        replica.reload = load

    return prepare


@pytest.mark.parametrize("trainer", [None, 9])
@pytest.mark.parametrize("otherwise", [POISON, LETHAL])
async def test_weights_that_pass_on_one_of_ten_leave_all_ten_serving(start, otherwise, trainer):
    rig = await start("pools.r.replicas=10", prepare=only_on("r-3", otherwise=otherwise))
    await rig.publish(7)
    for _ in range(5):  # more often than a replica may restart
        with pytest.raises(PublishRejected, match="only 1 of 10 replicas of r did"):
            await rig.publish(9, trainer=trainer)
    await settle()
    assert await tokens(rig) == {(f"r-{index}", None, 7, 7) for index in range(10)}


async def test_a_rolling_reload_counts_the_whole_pool_once_one_has_failed(start):
    settings = "pools.r.replicas=4", "weights.rolling=true", "max_staleness=1"
    rig = await start(*settings, prepare=only_on("r-0", otherwise=POISON))
    with pytest.raises(PublishRejected, match="only 1 of 4"):
        await rig.publish(9, trainer=9)


async def test_a_few_do_not_reject_weights_while_most_are_restarting(start):
    rig = await start("pools.r.replicas=3")
    for replica in rig.replicas[1:]:
        replica.fail(crash)
    rig.replicas[0].skips = 99
    await asyncio.sleep(5)
    assert (await rig.publish(9, trainer=9)).replicas == ["r-1", "r-2"]


async def test_replicas_that_do_not_answer_have_no_vote(start):
    async def gone(*_):
        raise ConnectionError("its node was lost")

    rig = await start("pools.r.replicas=5")
    for replica, how in zip(rig.replicas, [hang, hang, gone, gone], strict=False):
        replica.reload = how
    assert (await rig.publish(9)).replicas == ["r-4"]


async def test_between_two_the_trainer_decides_at_once(start):
    rig = await start(prepare=only_on("r-1", otherwise=20))
    assert (await rig.publish(9, trainer=9)).replicas == ["r-1"]
    assert rig.events("rolled_back") == []


@pytest.mark.parametrize("faulty", [0, 1])
async def test_without_a_trainer_a_cold_start_decides(rig, faulty):
    only_on(otherwise=20)("", rig.replicas[faulty])
    assert "r-1" in (await rig.publish(9)).replicas
    assert "for a cold start" in rig.events("replica_restarting")[0]["reason"]
    await settle()
    assert await tokens(rig) == {("r-0", None, 9, 9), ("r-1", None, 9, 9)}


async def test_weights_that_fail_after_a_cold_start_too_are_rejected(start):
    rig = await start(prepare=only_on("r-0", otherwise=POISON))
    with pytest.raises(PublishRejected, match="only 1 of 2"):
        await rig.publish(9)
    assert (await tokens(rig), rig.restarts()) == (
        {(r, None, 0, 0) for r in ("r-0", "r-1")},
        [0, 1],
    )


def crashing_on_a_prompt(_, replica):
    generate, score = replica.generate, replica.score

    async def unless_crashed(prompt, work):
        if prompt[:1] == CRASHING:
            replica.fail(crash)
        result = await work
        return await crash() if replica.ping is crash else result

    replica.generate = lambda request: unless_crashed(request.begun.prompt_ids, generate(request))
    replica.score = lambda sequence: unless_crashed(sequence, score(sequence))


@pytest.mark.parametrize(("replicas", "restarts"), [(1, 1), (1, 3), (2, 3), (10, 3)])
async def test_a_prompt_that_crashes_its_engine_fails_alone(start, replicas, restarts):
    settings = f"pools.r.replicas={replicas}", f"recovery.max_restarts={restarts}"
    rig = await start(*settings, prepare=crashing_on_a_prompt)
    for step in range(4):
        prompts = [[1], [*CRASHING, step], [2], [3]]
        errors = [rollout.error for rollout in await rig.generate(prompts, n=8)]
        assert errors == [None] * 8 + ["crashed_engine"] * 8 + [None] * 16
        await rig.publish()
        assert rig.steps()[-1]["errors"] == {"crashed_engine": 8}
        await settle()
        assert rig.states() == ["serving"] * replicas


async def test_it_costs_three_crashes_and_one_when_it_comes_again(start):
    rig = await start("pools.r.replicas=1", prepare=crashing_on_a_prompt)
    for crashes in 3, 4:
        calls = [rig.generate([CRASHING]) for _ in range(8)]
        assert {r.error for (r,) in await asyncio.gather(*calls)} == {"crashed_engine"}
        assert rig.restarts() == [crashes]


async def test_a_sequence_that_crashes_its_engine_is_named(start):
    rig = await start(prepare=crashing_on_a_prompt)
    with pytest.raises(FleetError, match="sequence 1 cannot be scored: engines crashed on it"):
        await rig.score([[1, 2], [*CRASHING, 2]])
    await settle()
    assert rig.states() == ["serving"] * 2


async def test_one_among_many_is_found_without_trying_each_alone(start):
    def prepare(name, replica):
        crashing_on_a_prompt(name, replica)
        replica.capacity, replica.token_seconds = 256, 30

    rig, began = await start("pools.r.replicas=1", prepare=prepare), now()
    rollouts = await rig.generate([[20 + index] for index in range(255)] + [CRASHING])
    assert [rollout.error for rollout in rollouts] == [None] * 255 + ["crashed_engine"]
    assert (rig.restarts(), now() - began < 60 * 60) == ([4], True)


async def test_many_such_prompts_in_a_row_stop_nothing(start):
    rig = await start("pools.r.replicas=1", prepare=crashing_on_a_prompt)
    rollouts = await rig.generate([[*CRASHING, index] for index in range(12)])
    assert {rollout.error for rollout in rollouts} == {"crashed_engine"}
    assert await tokens(rig) == {("r-0", None, 0, 0)}


async def test_a_continued_rollout_that_times_out_costs_its_replica_nothing(start):
    async def time_out(request):
        return Rollout(prompt_ids=request.begun.prompt_ids, error=ErrorKind.TIMEOUT)

    rig = await start("max_staleness=1", "pools.r.replicas=1")
    rig.replicas[0].tokens, generating = 100, asyncio.create_task(rig.generate())
    await asyncio.sleep(2)
    rig.replicas[0].generate = time_out
    await rig.publish()
    assert ([r.error for r in await generating], rig.events("replica_quarantined")) == (
        ["timeout"],
        [],
    )


@pytest.mark.parametrize(("minutes", "state"), [(25, "serving"), (5, "failed")])
async def test_restarts_are_a_rate(rig, minutes, state):
    for _ in range(8):
        rig.replicas[0].fail(crash)
        await asyncio.sleep(60 * minutes)
    assert rig.states() == [state, "serving"]


@pytest.mark.parametrize("frozen", [["reload"], ["probe"], ["reload", "progress", "ping"]])
async def test_a_replica_that_freezes_in_a_reload_is_out_in_30_s(start, frozen):
    rig = await start("pools.r.replicas=3", "timeouts.reload=16000")  # as for Kimi K3
    for method in frozen:
        setattr(rig.replicas[1], method, hang)
    began = now()
    assert (await rig.publish(9, trainer=9)).replicas == ["r-0", "r-2"]
    assert (now() - began < 30, rig.states()[1]) == (True, "starting")


@pytest.mark.parametrize(
    ("progress", "passes"),
    [
        (lambda: Progress(int(now() / 15)), True),
        (lambda: Progress(0, usual_seconds=300), True),
        (lambda: Progress(0, usual_seconds=100), False),
    ],
)
async def test_a_slow_load_may_go_on_while_it_makes_its_usual_progress(start, progress, passes):
    async def slowly(*arguments):
        await asyncio.sleep(1000)
        return await reload(*arguments)

    rig = await start("timeouts.reload=1100" if progress().usual_seconds else "timeouts.reload=60")
    slow, reload = rig.replicas[0], rig.replicas[0].reload
    slow.reload, slow.progress = slowly, lambda: asyncio.sleep(0, progress())
    assert ("r-0" in (await rig.publish(9, trainer=9)).replicas) == passes


async def test_a_store_that_freezes_is_left_behind_as_soon(start):
    rig = await start("timeouts.reload=16000")
    rig.hardware.stores["r-1"].seal = rig.hardware.stores["r-1"].ping = hang
    began = now()
    assert (await rig.publish(9, trainer=9)).replicas == ["r-0", "r-1"]
    assert now() - began < 30


@pytest.mark.parametrize("frozen", ["start", "reload", "probe"])
async def test_publishes_go_on_while_a_replica_that_joins_is_frozen(start, frozen):
    rig = await start("timeouts.reload=16000")
    await rig.publish(trainer=1)
    rig.hardware.prepare = lambda _, replica: setattr(replica, frozen, hang)
    scaling = asyncio.create_task(rig.coordinator.scale(3, None))
    while not scaling.done():
        began = now()
        assert (await rig.publish(9, trainer=9)).replicas == ["r-0", "r-1"]
        assert now() - began < 30
        await asyncio.sleep(10)
    assert "r-2" in str(scaling.exception())


async def test_the_next_trainer_publishes_after_one_died_in_its_commit(start):
    rig = await start("timeouts.reload=16000")
    await rig.write(publish_id := await rig.begin(has_reference=True), 9)
    orphan, began = asyncio.create_task(rig.commit(publish_id, 9)), now()
    await asyncio.sleep(1)
    assert (await rig.publish(7, trainer=7)).version == 1
    assert (now() - began < 30, "was silent" in str(orphan.exception())) == (True, True)


async def test_a_trainer_that_says_it_is_scoring_may_take_longer(rig):
    await rig.write(publish_id := await rig.begin(has_reference=True), 9)
    committing = asyncio.create_task(rig.commit(publish_id, 9))
    while request := await rig.publisher.next_to_score(publish_id):
        for _ in range(10):
            rig.publisher.scored(publish_id, await asyncio.sleep(10))
        rig.publisher.scored(publish_id, [[-10.0] * 2] * len(request.sequences))
    assert (await committing).version == 1


async def test_scaling_down_frees_the_nodes_store(start):
    rig = await start("pools.r.replicas=3")
    await rig.publish(9)
    await rig.coordinator.scale(1, None)
    await asyncio.sleep(1)
    assert [store.killed for store in rig.hardware.stores.values()] == [False, True, True]
    await rig.coordinator.scale(2, None)
    assert await tokens(rig) == {("r-0", None, 9, 9), ("r-3", None, 9, 9)}


async def test_the_last_store_with_the_version_in_service_stays_until_the_next(start):
    rig = await start()
    await rig.publish(9)
    rig.hardware.stores["r-0"].kill()
    await rig.write(await rig.begin(), 7)  # which finds that out
    await rig.coordinator.scale(1, None)
    await rig.publisher.reject(rig.staging.publish_id, "abandoned")
    assert not rig.hardware.stores["r-1"].killed
    await rig.publish(7)
    assert rig.hardware.stores["r-1"].killed


async def test_one_call_of_score_has_one_version(rig):
    for replica in rig.replicas:
        replica.score = lambda _, it=replica: asyncio.sleep(1, [it.logprob])
    before = asyncio.create_task(rig.score([[1, 2]] * 100))
    publishing = asyncio.create_task(rig.publish(9))
    await asyncio.sleep(5)
    assert await rig.score([[1, 2]] * 100) == (1, [[-10.0]] * 100)
    assert (await before, (await publishing).version) == ((0, [[-1.0]] * 100), 1)


@pytest.mark.parametrize("replicas", [1, 2])
async def test_a_checkpoint_that_changed_is_not_served_as_version_0(start, replicas):
    def reading(byte):
        found = Findings(checkpoint=Converted(0, "v\nw", bytes([0] * 8 + [byte] * 8)))
        return lambda _, replica: setattr(replica, "findings", found)

    rig = await start(f"pools.r.replicas={replicas}", prepare=reading(1))
    rig.hardware.prepare = reading(2)
    rig.replicas[0].fail(crash)
    await settle()
    assert (rig.states()[0], rig.failed_checks()) == ("stale", [("r-0", "digests")])
    assert rig.coordinator.status().replicas[0].reason.startswith("w differs from the checkpoint")
    for replica in rig.replicas:
        replica.findings = Findings()  # a load of whole weights reads no checkpoint
    assert "r-0" in (await rig.publish(9)).replicas


async def test_a_refused_prompt_is_stored_once(rig):
    assert {r.error for r in await rig.generate([[1] * 1000], n=50)} == {"prompt_too_long"}
    await rig.publish()
    stored = pq.read_table(rig.folder / "rollouts")["prompt_ids"].to_pylist()
    assert Counter(map(len, stored)) == {1000: 1, 0: 49}


@pytest.mark.parametrize("seed", range(2))
def test_a_short_simulation_under_many_faults(seed):
    (result,) = simulation.measure(steps=200, faults=60, seed=seed)
    assert result.met, result
    assert result.profile["crashed_engine"] and result.profile["rejected_rightly"]
