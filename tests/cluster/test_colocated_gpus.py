"""A colocated job's actors, at full size, on a real Ray cluster whose GPUs are only logical."""

import asyncio
import os

import pytest
import ray

from fleet import Fleet, FleetError
from fleet.cluster import connection, placement
from fleet.cluster.actors import CoordinatorActor
from fleet.cluster.hardware import RayHardware
from fleet.config import load_config
from fleet.plan import make_plan
from fleet.recipes.trainer import group
from tests.support.cluster import pretend_gpus

pytestmark = pytest.mark.engine

DEVICES = [str(id) for id in range(10, 18)]  # as a scheduler may have given the node


def visible(*_):
    return os.environ["CUDA_VISIBLE_DEVICES"].split(",")


class Worker:
    """Placed as a TrainerWorker is, without loading 61 GB."""

    load = visible

    def __init__(self, plan, rank):
        pass

    def run(self, call):
        return call(self)


def test_each_trainer_worker_lands_on_a_gpu_of_a_replica(monkeypatch, tmp_path):
    pretend_gpus(monkeypatch, 8, 85 * 10**9)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 8, "memory": 2e12}')
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(DEVICES))
    monkeypatch.setattr(group, "TrainerWorker", Worker)
    config = load_config("configs/qwen3_moe_8xh100.yaml", [f"run_dir={tmp_path}"])
    with connection.connect(plan := make_plan(config, to_start=False)):
        plan = placement.fit(plan)
        with placement.reserve_replicas(plan) as rooms:
            hardware = RayHardware(plan, rooms, 5)
            with group.start_trainer(plan, hardware.gpus()) as trainer:
                for restarts in range(2):
                    engines = {name: hardware.launch("rollout", name, restarts) for name in rooms}
                    for name, engine in engines.items():
                        seen = ray.get(engine.actor.__ray_call__.remote(visible), timeout=120)
                        assert sorted(seen) == sorted(gpu.id for gpu in rooms[name].gpus)
                assert ray.get(trainer._loading, timeout=120) == [[id] for id in DEVICES]

            asyncio.run(hardware.release("rollout-0", gently=False))
            table = ray.util.placement_group_table(rooms["rollout-0"].group)
            assert table["state"] == "CREATED"  # or another job could take the trainer's GPUs
            asyncio.run(hardware.reserve("rollout", ["rollout-4"]))

            coordinator = ray.remote(CoordinatorActor).options(num_cpus=0).remote()
            ray.get(coordinator.open.remote(plan, tmp_path, hardware, {}), timeout=120)
            with Fleet(plan, coordinator, tmp_path) as fleet:
                places = [fleet.reserve_trainer() for _ in DEVICES]
                asked = ray.remote(visible).options(**places[-1]).remote()
                assert ray.get(asked, timeout=120) == DEVICES[-1:]
                with pytest.raises(FleetError, match=r"8 GPU\(s\) already has a trainer"):
                    fleet.reserve_trainer()


def test_replicas_that_wait_for_more_gpus_still_leave_the_trainer_room(monkeypatch):
    """On a cluster that may grow. One GPU would have to hold all three."""
    monkeypatch.setattr(placement, "gpus_by_node", lambda: {"node": 1})
    monkeypatch.setattr(placement, "kinds_of_gpu", lambda _: {(85 * 10**9, 90)})
    monkeypatch.setattr(placement, "check_software", lambda *_: None)
    keys = ["colocate=true", "pools.rollout.replicas=3", "train.workers=3"]
    plan = make_plan(load_config("configs/qwen3_1xh100.yaml", keys), to_start=False)
    assert placement.fit(plan).pools[0].engine["gpu_memory_utilization"] < 0.9
