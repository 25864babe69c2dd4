"""A small MoE on real replicas: two of NVFP4 and one of BF16 at ETP=4, and NVFP4 at TP=1."""

from functools import partial

import pytest
import torch

from fleet import Fleet, Sampling
from fleet.runs.records import read_events, read_steps
from jobs.faults import on_workers
from tests.support import fp4
from tests.support.fsdp import publish_from_two_ranks
from tests.support.live import in_workers
from tests.support.models import distance, logprobs_of, nudged, save, tiny_model

pytestmark = pytest.mark.engine

RELOADS = 5
SEQUENCE = list(range(10, 300, 3))
ENGINE = {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 24}
POOLS = {
    "nvfp4": {"profile": "nvfp4", "replicas": 2, "tensor_parallel": 4},
    "bf16": {"profile": "bf16", "tensor_parallel": 4},
    "single": {"profile": "nvfp4"},
}


@torch.no_grad()
def version(number):
    """Unrelated weights for each, with experts that matter and routing that noise cannot flip."""
    model = tiny_model("qwen3_moe", seed=number, num_experts_per_tok=4)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj *= 4
    return model


@torch.no_grad()
def with_rounded_experts(model):
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.copy_(fp4.rounded(parameter))
    return model


def scores(fleet):
    """From every replica: lone requests take turns."""
    return {
        pool: [fleet.score([SEQUENCE], pool=pool)[0] for _ in range(settings.get("replicas", 1))]
        for pool, settings in POOLS.items()
    }


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """It starts cold on the last version, so that the reloads end where it began."""
    model = save(version(RELOADS), tmp_path_factory.mktemp("moe"))
    config = {"model": model, "run_dir": tmp_path_factory.mktemp("run"), "pools": POOLS}
    with Fleet.start(config | {"engine": ENGINE, "recovery": {"max_restarts": 0}}) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def history(fleet):
    """Every replica's scores at the cold start and after each reload."""
    history = [scores(fleet)]
    for number in range(1, RELOADS + 1):
        for pool in POOLS:
            fleet.generate([[5, 6, 7]], Sampling(n=4, max_tokens=4), pool=pool)
        fleet.publish(version(number))
        history.append(scores(fleet))
    return history


@pytest.fixture(scope="module", autouse=True)
def records(fleet, history):
    """As those reloads left them."""
    return fleet.status(), read_steps(fleet.run_dir), read_events(fleet.run_dir)


def serving(fleet):
    return [replica.name for replica in fleet.status().replicas if replica.state == "serving"]


def test_five_reloads_raise_no_error_and_build_no_kernel(records):
    status, steps, events = records
    assert [(step["rollouts"], step["errors"]) for step in steps] == [(12, {})] * RELOADS
    for replica in status.replicas:
        method = {"nvfp4": "Nvfp4MoEMethod", "bf16": "Bf16MoEMethod"}[replica.profile]
        assert (replica.state, replica.kernel.method) == ("serving", method)
        loads = RELOADS + 3  # with the cold start and the proof
        assert (replica.kernel.builds, replica.kernel.conversions) == (1, loads)
        assert "CPUUnquantizedExperts" in replica.kernel.experts
    trials = [event for event in events if event["event"] == "verified"]
    mine = [event["replicas"]["nvfp4-1"]["conversions"] for event in trials]
    assert mine == list(range(3, RELOADS + 4))


def test_after_them_every_replica_equals_its_cold_start(history):
    assert history[-1] == history[0] != history[1]


@pytest.mark.parametrize("pool", POOLS)
def test_each_version_agrees_with_transformers_on_the_same_weights(history, pool):
    for number in range(1, RELOADS + 1):
        plain = logprobs_of(version(number), SEQUENCE)
        rounded = logprobs_of(with_rounded_experts(version(number)), SEQUENCE)
        same, other = (plain, rounded) if pool == "bf16" else (rounded, plain)
        for served in history[number][pool]:
            assert distance(served, same) < 0.03 < distance(served, other) / 2


def test_layers_that_reuse_each_others_memory_load_the_same(fleet, history):
    def recycle_from(size):
        from fleet.engine.cpu import repairs

        before, repairs.LARGE_BYTES = repairs.LARGE_BYTES, size
        return before

    for replica in serving(fleet):
        usual, *_ = in_workers(fleet, replica, lambda _: recycle_from(1))
    for number in (1, RELOADS):
        assert len(fleet.publish(version(number)).replicas) == 4
        assert scores(fleet) == history[number]
    for replica in serving(fleet):
        in_workers(fleet, replica, lambda _: recycle_from(usual))


def test_etp4_and_tp1_round_to_the_same_values(fleet):
    def values(model):
        layer = model.model.layers[1].mlp.experts.routed_experts
        return [
            weights.flatten(1).float().tolist() for weights in (layer.w13_weight, layer.w2_weight)
        ]

    fleet.publish(version(RELOADS))
    # The kernel's layout permutes each expert's values, so compare them sorted.
    model = with_rounded_experts(version(RELOADS)).model.layers[1].mlp.experts
    for replica in ("nvfp4-0", "single-0"):
        ranks = in_workers(fleet, replica, values)
        for index, expected in enumerate((model.gate_up_proj, model.down_proj)):
            held = torch.cat([torch.tensor(rank[index]) for rank in ranks], dim=1)
            assert held.sort().values.equal(expected.flatten(1).float().sort().values)


def test_a_small_step_travels_as_a_delta_and_equals_a_full_sync(fleet):
    fleet.publish(version(RELOADS))
    delta = fleet.publish(model := nudged(version(RELOADS)))
    after_the_delta = scores(fleet)
    fleet.publish(version(1))
    assert delta.bytes < 0.05 * fleet.publish(model).bytes
    assert scores(fleet) == after_the_delta


def test_two_fsdp_ranks_publish_shard_to_shard_what_the_cold_start_had(fleet, history):
    fleet.publish(version(1))
    full, delta = publish_from_two_ranks(fleet, partial(version, RELOADS))
    assert scores(fleet) == history[0]
    size = sum(tensor.nbytes for tensor in version(1).state_dict().values())
    assert (len(delta.replicas), delta.whole, delta.bytes < 0.05 * full.bytes) == (4, [], True)
    assert size / 2 <= full.rank_bytes["read"] == full.rank_bytes["sent"] < 0.51 * size

    def received(worker):
        return worker.weight_transfer_engine.received()

    for replica in "nvfp4-0", "bf16-0":
        assert all(size / 4 < one < 0.26 * size for one in on_workers(fleet, replica, received))


def test_a_kernel_rebuilt_in_one_rank_takes_its_replica_out(fleet, request):
    def forget_kernel(model):
        if torch.distributed.get_rank() == 2:
            model.model.layers[1].mlp.experts.routed_experts.quant_method.moe_kernel = None

    request.addfinalizer(lambda: fleet.scale(2, pool="nvfp4"))  # which replaces it
    in_workers(fleet, "nvfp4-1", forget_kernel)
    assert fleet.publish(version(1)).replicas == ["nvfp4-0", "bf16-0", "single-0"]
    reason = fleet.status().replicas[1].reason
    assert "rank 2, model.layers.1.mlp.experts.routed_experts: quant_method.moe_kernel" in reason
    rollouts = fleet.generate([[5]], Sampling(n=4, max_tokens=2), pool="nvfp4").rollouts
    assert {(r.replica, r.error) for r in rollouts} == {("nvfp4-0", None)}
