"""The default job's actors on a real Ray cluster whose GPUs are only logical."""

import asyncio
import os

import pytest
import ray

from fleet import FleetError
from fleet.cluster import connection, placement
from fleet.cluster.hardware import RayHardware
from fleet.config import load_config
from fleet.plan import make_plan
from fleet.recipes import job
from tests.support.cluster import pretend_gpus
from tests.support.live import eventually
from tests.support.sizes import default_sized_folder

pytestmark = pytest.mark.engine


class Placed(Exception):
    """The job got as far as starting its engines, which need a real GPU."""


@pytest.fixture(scope="module")
def default_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    overrides = [f"model={default_sized_folder(folder)}", f"run_dir={folder}/run", "device=cuda"]
    return lambda *more: make_plan(load_config("configs/local.yaml", [*overrides, *more]))


def gpu_of(actor):
    def report(_):
        share = ray.get_runtime_context().get_assigned_resources()["GPU"]
        return os.environ["CUDA_VISIBLE_DEVICES"], share

    return ray.get(actor.__ray_call__.remote(report), timeout=120)


def test_the_default_job_is_placed_on_one_gpu(default_job, monkeypatch):
    pretend_gpus(monkeypatch, 1)
    monkeypatch.setattr(placement, "LOCAL_SECONDS", 5)
    found = {}

    def launch(plan, reservations, *_):
        hardware = RayHardware(plan, reservations, 5)
        for name in reservations:
            found[name] = gpu_of(hardware.launch("rollout", name, 0).actor)
        actors = ray._private.state.actors().values()
        (trainer,) = [actor for actor in actors if actor["ActorClassName"] == "TrainerWorker"]
        eventually(lambda: ray._private.state.actors(trainer["ActorID"])["State"] == "ALIVE")
        found["trainer"] = "0", plan.trainer.resources["GPU"]
        free = 1 - sum(share for _, share in found.values())
        eventually(lambda: ray.available_resources().get("GPU", 0) == pytest.approx(free, abs=1e-3))
        assert gpu_of(hardware.launch("rollout", "rollout-0", 1).actor) == found["rollout-0"]
        raise Placed(plan)

    monkeypatch.setattr(job, "launch", launch)
    with connection.connect(default_job()):
        with pytest.raises(Placed) as placed:
            job.run_job(default_job(), print)
        assert {name: gpu for name, (gpu, _) in found.items()} == dict.fromkeys(
            ["rollout-0", "rollout-1", "trainer"], "0"
        )

        (plan,) = placed.value.args
        with placement.reserve_replicas(plan) as reservations, placement.reserve_trainer(plan):
            hardware = RayHardware(plan, reservations, 2)
            asyncio.run(hardware.reserve("rollout", ["rollout-2"]))
            with pytest.raises(FleetError, match=r"no room for rollout-3: 0.\d+ GPU needed"):
                asyncio.run(hardware.reserve("rollout", ["rollout-3"]))
            asyncio.run(hardware.release("rollout-2", gently=False))
            asyncio.run(hardware.reserve("rollout", ["rollout-3"]))

        with pytest.raises(FleetError, match=r"too little to share. It takes 6 x 2.\d GiB"):
            job.run_job(default_job("pools.rollout.replicas=6"), print)


def test_on_two_gpus_the_trainer_keeps_one_to_itself(default_job, monkeypatch):
    pretend_gpus(monkeypatch, 2)
    with connection.connect(default_job()):
        plan = placement.fit(default_job())
        with placement.reserve_replicas(plan) as rooms, placement.reserve_trainer(plan) as trainer:
            ask = ray.remote(ray.get_gpu_ids)
            places = [room.options() for room in rooms.values()] + [trainer]
            first, second, third = ray.get([ask.options(**p).remote() for p in places], timeout=60)
    assert first == second != third


def test_a_gpu_that_cannot_run_the_pool_is_refused_before_any_engine(default_job, monkeypatch):
    pretend_gpus(monkeypatch, 3, capability=75)
    with pytest.raises(FleetError, match="BF16 needs a GPU of SM80 or later, not SM75"):
        job.run_job(default_job(), print)
