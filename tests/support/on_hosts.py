"""What test_live_hosts.py runs on its head, since pytest itself is outside that network."""

import signal
import sys

import psutil

from fleet import Fleet, Sampling
from fleet.bench import hosts
from fleet.bench.measure import stored_bytes
from fleet.runs.records import read_events
from jobs.faults import store_among
from tests.support.models import distance, logprobs_of, nudged, tiny_model


def version(seed):
    """More than a frozen host's socket buffers would absorb."""
    return tiny_model(seed=seed, intermediate_size=16384, initializer_range=0.03)


def assert_serves(fleet, model, replicas):
    rollouts = fleet.generate([[5, 6, 7]], Sampling(n=4, max_tokens=8, ignore_eos=True)).rollouts
    assert {(r.replica, r.error) for r in rollouts} == {(name, None) for name in replicas}
    for rollout in rollouts:
        expected = logprobs_of(model, rollout.prompt_ids + rollout.token_ids)[-8:]
        assert distance(rollout.logprobs, expected) < 0.05


def events(fleet, kind):
    return [event for event in read_events(fleet.run_dir) if event["event"] == kind]


def a_replica_spans_two_hosts(config, names):
    config["pools"] = {"r": {"tensor_parallel": 2, "span_nodes": True}}
    with Fleet.start(config | {"weights": {"transport": "directory"}}) as fleet:
        report = fleet.publish(model := version(1))
        assert report.transport == "directory"
        assert_serves(fleet, model, ["r-0"])
        assert not list((fleet.run_dir / "outbox").iterdir())
        size = sum(parameter.nbytes for parameter in model.parameters())
        for name in names[1:]:
            store = store_among(map(psutil.Process, hosts.processes_of(name)))
            assert size / 2 < stored_bytes(store.pid) < 0.51 * size


def one_copy_crosses_to_a_host_of_two_ranks(config, _):
    def crossing(model):
        before = psutil.net_io_counters(pernic=True)["eth0"].bytes_sent
        fleet.publish(model)
        return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent - before

    with Fleet.start(config | {"pools": {"r": {"tensor_parallel": 2}}}) as fleet:
        model = version(1)
        size = sum(parameter.nbytes for parameter in model.parameters())
        assert size < crossing(model) < 1.1 * size
        assert crossing(nudged(model)) < 0.05 * size
        assert_serves(fleet, model, ["r-0"])


def a_host_freezes_and_is_lost(config, names):
    config |= {"pools": {"r": {"replicas": 2}}, "max_staleness": 1}
    config |= {"weights": {"rolling": True, "bucket_mib": 1}, "timeouts": {"reload": 44}}
    with Fleet.start(config) as fleet:
        placed = {replica.node: replica.name for replica in fleet.status().replicas}
        assert placed.keys() == {hosts.address(1), hosts.address(2)}

        full = fleet.publish(model := version(1))
        delta = fleet.publish(nudged(model))
        assert (full.transport, delta.transport) == ("collective", "collective")
        assert delta.bytes < 0.05 * full.bytes
        assert_serves(fleet, model, ["r-0", "r-1"])

        store = store_among(map(psutil.Process, hosts.processes_of(names[2])))

        def freezing_once_begun(weights):
            store.send_signal(signal.SIGSTOP)
            yield from weights.items()

        assert fleet.publish(freezing_once_begun(version(2).state_dict())).replicas == [
            "r-0",
            "r-1",
        ]
        assert [event["transport"] for event in events(fleet, "transport_failed")] == ["collective"]
        report = fleet.publish(model := version(3))
        assert report.transport == "collective"
        assert_serves(fleet, model, ["r-0", "r-1"])

        hosts.power_off(names[2])
        assert_serves(fleet, model, survivor := [placed[hosts.address(1)]])
        report = fleet.publish(model := version(4))
        assert report.replicas == survivor
        assert_serves(fleet, model, survivor)


if __name__ == "__main__":
    scenario, model, run_dir, *names = sys.argv[1:]
    config = {"model": model, "run_dir": run_dir, "engine": {"max_model_len": 128}}
    globals()[scenario](config, names)
