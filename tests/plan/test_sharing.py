from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleet import FleetError
from fleet.cli.check import print_plan
from fleet.models.shape import Shape
from fleet.plan import memory, sharing
from fleet.plan.memory import GIB
from tests.support.models import tiny_model

GB = 10**9


def fit(plan, gpus=1, gpu_bytes=16 * GB, outside=False):
    if not sharing.is_needed(plan, gpus, outside_trainer=outside):
        return plan
    return sharing.share(plan, gpus, gpu_bytes, outside_trainer=outside)


def fractions(plan):
    return [pool.resources["GPU"] for pool in plan.pools for _ in pool.replicas]


@pytest.fixture(scope="module")
def by_replicas(plan):
    return {replicas: plan(f"pools.rollout.replicas={replicas}") for replicas in (1, 2, 3)}


@given(st.integers(16, 288), st.integers(1, 3))
def test_the_budgets_of_the_default_job_fit_any_gpu_from_16_gb(by_replicas, size, replicas):
    whole = by_replicas[replicas]
    shared = fit(whole, gpu_bytes=size * GB)
    (pool,), trainer = shared.pools, shared.trainer
    assert replicas * pool.budget + trainer.budget <= 0.92 * size * GB
    assert sum(fractions(shared)) + trainer.resources["GPU"] <= 1
    assert whole.pools[0].kv_bytes < pool.engine["kv_cache_memory_bytes"]
    held = pool.weight_bytes + pool.engine["kv_cache_memory_bytes"] + memory.CUDA_CONTEXT
    assert held < pool.budget
    assert trainer.state_bytes + memory.CUDA_CONTEXT < trainer.budget
    # vLLM's check at a restart, when its neighbours are full and it has made its context.
    free = size * GB - trainer.budget - (replicas - 1) * pool.budget - memory.CUDA_CONTEXT
    assert pool.engine["gpu_memory_utilization"] * size * GB <= free


def test_16_gb_leave_room_to_scale_by_one(plan):
    shared = fit(plan())
    assert 3 * fractions(shared)[0] + shared.trainer_gpus <= 1


def test_the_smallest_gpu_is_the_smallest_that_fits(plan):
    smallest = sharing.smallest_gpu(plan())
    assert fit(plan(), gpu_bytes=smallest + 1).trainer.budget
    with pytest.raises(FleetError, match=r"2 x \d.\d GiB for the replicas .* GiB for the trainer"):
        fit(plan(), gpu_bytes=smallest - 2)
    assert sharing.smallest_gpu(plan("train.workers=2")) is None


@pytest.mark.parametrize(
    ("overrides", "gpus", "outside"),
    [
        ([], 3, False),
        ([], 0, False),  # a cluster that has yet to grow
        ([], 2, True),
        (["train.gpus_per_worker=0"], 2, False),
        (["train.gpus_per_worker=0", "pools.rollout.replicas=1"], 1, True),
        (["train.workers=2"], 2, False),  # NCCL would refuse to share
        (["pools.rollout.tensor_parallel=3"], 6, False),
        (["pools.rollout.replicas=1", "engine.gpu_memory_utilization=0.92"], 1, True),
        (["device=cpu"], 1, False),
    ],
)
def test_whole_gpus_are_kept(plan, overrides, gpus, outside):
    whole = plan(*overrides)
    assert fit(whole, gpus, outside=outside) == whole


@pytest.mark.parametrize(
    ("overrides", "gpus", "expected"),
    [
        ([], 2, [0.5, 0.5]),
        (["pools.rollout.replicas=5"], 3, [1 / 3] * 5),
        (["train.workers=2"], 3, [0.5, 0.5]),
        (["pools.wide.tensor_parallel=3"], 5, [0.5, 0.5, 3]),
    ],
)
def test_with_several_gpus_only_replicas_of_one_rank_share(plan, overrides, gpus, expected):
    shared = fit(plan(*overrides), gpus)
    assert fractions(shared) == pytest.approx(expected, abs=2e-4)
    assert (shared.trainer.resources["GPU"], shared.trainer.budget) == (1, None)


def test_a_fleet_without_a_trainer_spreads_over_all_of_several_gpus(plan):
    assert (
        fractions(fit(plan("train=null", "pools.rollout.replicas=4"), 2, outside=True)) == [0.5] * 4
    )


def test_fleet_check_names_the_smallest_gpu(plan, capsys):
    print_plan(plan())
    assert f"One would need {sharing.smallest_gpu(plan()) / GIB:.1f} GiB" in capsys.readouterr().out


def test_replicas_that_do_not_fit_side_by_side_are_refused(plan):
    with pytest.raises(FleetError, match=r"2 x 13.7 GiB is too little.* pools.rollout.replicas"):
        fit(plan("pools.rollout.replicas=16"), 3)


@pytest.mark.parametrize("train", ["train=null", "seed=0"])
def test_an_outside_trainer_is_left_room_beside_a_lone_replica(plan, train):
    whole = plan("pools.rollout.replicas=1", train)
    shared = fit(whole, outside=True)
    room = shared.trainer_gpus * memory.usable(16 * GB)
    assert room > memory.trainer_state(whole.model.shape, None) + memory.CUDA_CONTEXT
    assert room + shared.pools[0].budget <= memory.usable(16 * GB)


def test_an_outside_trainer_is_no_reason_to_refuse(plan):
    shared = fit(plan(), gpu_bytes=6 * GB, outside=True)
    assert 0 < shared.trainer_gpus < 0.1


def test_sizes_in_the_config_are_kept(plan):
    (pool,) = fit(plan(f"engine.kv_cache_memory_bytes={GIB}")).pools
    assert pool.engine["kv_cache_memory_bytes"] == GIB
    (pool,) = fit(plan("pools.rollout.engine.gpu_memory_utilization=0.25")).pools
    assert pool.budget == 4 * GB


def test_a_replica_has_room_for_its_adapter(plan):
    plans = plan("lora={rank: 64}"), plan()
    first, second = (sharing.smallest_gpu(replace(one, trainer_gpus=0)) for one in plans)
    more = first - second
    assert more >= 2 * memory.adapter(plan().model.shape, 64) > 0


def test_the_estimate_of_an_adapter_is_pefts():
    peft = pytest.importorskip("peft")
    model = tiny_model(intermediate_size=320, num_key_value_heads=2, tie_word_embeddings=False)
    shape, everywhere = Shape.of(model.config.to_dict()), r".*(_proj|embed_tokens|lm_head)"
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=everywhere))
    values = adapted.get_nb_trainable_parameters()[0]
    assert memory.adapter(shape, 16) == memory.adapter(shape, 12) == 2 * values


def test_a_dataset_with_its_default_lengths_fits_16_gb_too(plan):
    assert fit(plan("task.dataset=problems.jsonl")).trainer.budget > fit(plan()).trainer.state_bytes
    assert sharing.smallest_gpu(plan("task.dataset=problems.jsonl")) > sharing.smallest_gpu(plan())
