"""What a publish costs a real replica of a 135M model, and its node's store."""

import os

import pytest

from fleet import Fleet
from fleet.bench.measure import trim_heap, watching_memory
from fleet.runs.records import read_events
from jobs.faults import store_among
from tests.support.live import descendants, in_workers, running
from tests.support.models import load, perturbed
from tests.support.sizes import default_sized_folder

pytestmark = pytest.mark.engine


def test_a_publish_takes_memory_for_the_largest_layer_and_not_for_the_model(tmp_path):
    changed = perturbed(load(model := default_sized_folder(tmp_path / "model")), 0.15)
    config = {"model": model, "run_dir": tmp_path / "run", "pools": {"rollout": {}}}
    with Fleet.start(config | {"engine": {"max_model_len": 128}}) as fleet:
        (rank,) = in_workers(fleet, "rollout-0", lambda _: trim_heap() or os.getpid())
        store = store_among(running(descendants())).pid
        with watching_memory(rank) as in_rank, watching_memory(store) as in_store:
            sent = fleet.publish(changed).bytes
    largest = changed.get_input_embeddings().weight.nbytes
    assert in_rank[0] < 4 * largest < sent
    assert in_store[0] < largest
    assert "check_failed" not in {event["event"] for event in read_events(fleet.run_dir)}
