"""Requests, publishes, faults and scaling in any order, on scripted replicas in virtual time."""

import asyncio
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from fleet import FleetError
from fleet.bench.virtual_time import VirtualLoop
from fleet.runs.records import read_events
from tests.support.scripted import POISON, Rig, ScriptedReplica, crash, hang, settle

TIMEOUTS = ["timeouts.heartbeat=10", "timeouts.reload=10", "timeouts.rollout=10"]
PATIENCE = 5000
anyone = st.integers(0, 11)


class FleetMachine(RuleBasedStateMachine):
    @initialize(
        replicas=st.integers(1, 3),
        restarts=st.integers(1, 9),
        verify_first=st.booleans(),
        rolling=st.booleans(),
        staleness=st.integers(0, 2),
        two_pools=st.booleans(),
        has_reference=st.booleans(),
    )
    def start(self, replicas, restarts, verify_first, rolling, staleness, two_pools, has_reference):
        self.has_reference, self.staleness = has_reference, staleness
        self.turns = 0
        self.folder, self.loop = tempfile.TemporaryDirectory(), VirtualLoop()
        self.rig = Rig(
            Path(self.folder.name),
            f"pools.r.replicas={replicas}",
            f"weights.verify_first={verify_first}",
            f"weights.rolling={rolling and staleness > 0}",
            f"max_staleness={staleness}",
            f"colocate={not staleness}",
            f"recovery.max_restarts={restarts}",
            *["pools.other.replicas=1"] * two_pools,
            *TIMEOUTS,
        )
        self.loop.run_until_complete(self.rig.coordinator.start())
        self.calls, self.rollouts, self.committed, self.published = [], [], {0: 0}, 0

    def call(self, work):
        """In the background, so that the next rule falls in the midst of it."""
        self.calls.append(self.loop.create_task(asyncio.wait_for(work, PATIENCE)))

    def pick(self, things, index):
        things = list(things)
        return things[index % len(things)]

    @rule(seconds=st.sampled_from([0, 0.15, 0.6, 1.1, 3, 45]))
    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    @rule(prompts=st.integers(1, 3), n=st.integers(1, 6))
    def generate(self, prompts, n):
        async def generate():
            rollouts = await self.rig.generate([[p] for p in range(prompts)], n=n)
            assert [r.prompt_ids for r in rollouts] == [[i // n] for i in range(prompts * n)]
            self.rollouts += rollouts

        self.call(generate())

    @rule(bad=st.sampled_from([False, False, True]))
    def publish(self, bad):
        self.published += 1

        async def publish(weights):
            report = await self.rig.publish(
                weights, trainer=weights if self.has_reference else None
            )
            assert report.version not in self.committed
            assert not bad
            self.committed[report.version] = weights

        self.call(publish(POISON if bad else self.published))

    @precondition(lambda self: not self.staleness)
    @rule(seconds=st.sampled_from([0, 2, 50]), patience=st.sampled_from([0.5, None]))
    def take_a_turn(self, seconds, patience):
        self.turns += 1

        async def take(name):
            try:
                with suppress(TimeoutError):  # as at a Ctrl-C
                    beginning = asyncio.create_task(self.rig.coordinator.turns.begin(name))
                    self.calls.append(beginning)
                    await asyncio.wait_for(asyncio.shield(beginning), patience)
                    await asyncio.sleep(seconds)
            finally:
                self.rig.coordinator.turns.end(name)

        self.call(take(str(self.turns)))

    @rule(index=anyone, how=st.sampled_from([crash, hang]), only_reloads=st.booleans())
    def break_a_replica(self, index, how, only_reloads):
        replica = self.pick(self.rig.replicas, index)
        if only_reloads:
            replica.reload = how
        else:
            replica.fail(how)

    @rule(index=st.none() | anyone, times=st.integers(1, 4))
    def skip_loads(self, index, times):
        if self.has_reference:  # without a trainer, a fault that a whole pool shares cannot be seen
            everyone = self.rig.replicas
            for replica in everyone if index is None else [self.pick(everyone, index)]:
                replica.skips = times

    @rule(index=anyone)
    def plant_a_nan(self, index):
        self.pick(self.rig.replicas, index).weights = POISON

    @rule(index=anyone)
    def kill_a_store(self, index):
        self.pick(self.rig.hardware.stores.values(), index).kill()

    @rule(replicas=st.integers(1, 4))
    def scale(self, replicas):
        self.call(self.rig.coordinator.scale(replicas, "r"))

    @invariant()
    def whatever_serves_holds_the_version_in_service(self):
        status = self.rig.coordinator.status()
        assert {r.version for r in status.replicas if r.state == "serving"} <= {status.version}

    @invariant()
    def in_the_trainers_turn_no_engine_is_awake(self):
        if not self.rig.coordinator._replicas.may_start.is_set():
            assert all(replica.asleep or replica.stopped for replica in self.rig.replicas)

    def teardown(self):
        if not hasattr(self, "calls"):
            return
        try:
            self.loop.run_until_complete(self.finish())
            self.check_records()
        finally:
            self.loop.close()
            self.folder.cleanup()

    async def finish(self):
        outcomes = await asyncio.gather(*self.calls, return_exceptions=True)
        replicas = self.rig.coordinator._replicas
        try:
            await self.once_the_faults_stop_it_works(replicas)
        except FleetError:
            assert "min_replicas" in str(replicas.halted)
        finally:
            await self.rig.close()
        for outcome in outcomes:  # a TimeoutError here is a wait without an end
            if isinstance(outcome, BaseException) and not isinstance(outcome, FleetError):
                raise outcome

    async def once_the_faults_stop_it_works(self, replicas):
        for replica in self.rig.replicas:
            replica.skips = 0
            for method in ScriptedReplica.CALLS:
                vars(replica).pop(method, None)
        await settle()
        if any(replica.health.may_serve for replica in replicas):
            self.rollouts += await self.rig.generate(n=len(replicas.staying()))
        self.committed[(await self.rig.publish(200, trainer=200)).version] = 200
        self.rollouts += (rollouts := await self.rig.generate(n=len(replicas.staying())))
        assert {(r.error, *r.token_ids) for r in rollouts} == {(None, 200, 200)}

    def check_records(self):
        events, steps = read_events(self.rig.folder), self.rig.steps()
        trials = [event for event in events if event["event"] == "verified"]
        verified = {(name, trial["version"]) for trial in trials for name in trial["replicas"]}
        for rollout in self.rollouts:
            for token, version in zip(rollout.token_ids, rollout.weight_versions, strict=True):
                assert rollout.error or token == self.committed[version]
            if versions := rollout.weight_versions:
                assert (rollout.replica, versions[-1]) in verified
                assert 0 <= versions[-1] - versions[0] <= self.staleness
        for row in pq.read_table(self.rig.folder / "rollouts").to_pylist() if steps else ():
            assert row["weight_versions"][-1:] in ([], [steps[row["step"] - 1]["weight_version"]])
        assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
        assert sum(step["rollouts"] for step in steps) == len(self.rollouts)
        recorded = sum((Counter(step["errors"]) for step in steps), Counter())
        assert recorded == Counter(r.error for r in self.rollouts if r.error)
        by_replica = Counter()
        for step in steps:
            by_replica.update({name: r["rollouts"] for name, r in step["replicas"].items()})
        assert by_replica == Counter(r.replica for r in self.rollouts if r.replica)
        assert all(replica.stopped for replica in self.rig.replicas)


TestFleet = FleetMachine.TestCase
TestFleet.settings = settings(max_examples=60, stateful_step_count=40, phases=[Phase.generate])
