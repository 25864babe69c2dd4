"""Tiny models under `fp8` on real replicas."""

from typing import NamedTuple

import pytest
import torch

from fleet import Fleet, FleetError, Sampling
from fleet.runs.records import read_events, read_steps
from tests.support import fp8
from tests.support.live import in_workers
from tests.support.models import distance, logprobs_of, save, tiny_model

pytestmark = pytest.mark.engine

RELOADS = 5
SEQUENCE = list(range(10, 300, 3))
ENGINE = {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 24}


class Case(NamedTuple):
    model: str
    ranks: int
    expert_parallel: bool
    planted_in: str


DENSE = Case("llama", 1, False, "mlp.down_proj")
WHOLE_EXPERTS = Case("qwen3_moe", 2, True, "mlp.experts.routed_experts")
SPLIT_EXPERTS = Case("qwen3_moe", 2, False, "self_attn.o_proj")


@torch.no_grad()
def version(case, number):
    """Unrelated weights for each, with experts that matter and routing that noise cannot flip."""
    if case.model == "llama":
        return tiny_model(case.model, seed=number)
    model = tiny_model(case.model, seed=number, num_experts_per_tok=4)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj *= 4
    return model


@pytest.fixture(
    scope="module",
    params=[DENSE, WHOLE_EXPERTS, pytest.param(SPLIT_EXPERTS, marks=pytest.mark.long)],
    ids=["dense", "whole_experts", "split_experts"],
)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def life(case, tmp_path_factory):
    """It starts cold on the last version, and ends with a reload that must be refused."""

    def held(model, dense):
        layer = model.model.layers[1]
        experts = torch.ones(1) if dense else layer.mlp.experts.routed_experts.w2_weight
        return [one.float().tolist() for one in (layer.self_attn.o_proj.weight, experts)]

    def skip_a_conversion(model, name):
        method = model.get_submodule(f"model.layers.1.{name}").quant_method
        method.round_weights = lambda _: None

    config = {
        "model": save(version(case, RELOADS), tmp_path_factory.mktemp("model")),
        "run_dir": tmp_path_factory.mktemp("run"),
        "pools": {"a": {"profile": "fp8", "tensor_parallel": case.ranks}},
        "engine": ENGINE | {"enable_expert_parallel": case.expert_parallel},
        "recovery": {"max_restarts": 0},
    }
    with Fleet.start(config) as fleet:
        scores = fleet.score([SEQUENCE])
        for number in range(1, RELOADS + 1):
            fleet.generate([[5, 6, 7]], Sampling(n=4, max_tokens=4))
            fleet.publish(version(case, number))
            scores += fleet.score([SEQUENCE])
        seen = {"scores": scores, "status": fleet.status(), "steps": read_steps(fleet.run_dir)}
        sound = read_events(fleet.run_dir)
        seen["held"] = in_workers(fleet, "a-0", held, case is DENSE)
        in_workers(fleet, "a-0", skip_a_conversion, case.planted_in)
        with pytest.raises(FleetError) as rejection:
            fleet.publish(version(case, 1))
    return seen | {"events": sound, "rejection": str(rejection.value)}


def test_five_reloads_raise_no_error_and_build_no_kernel(case, life):
    assert [(step["rollouts"], step["errors"]) for step in life["steps"]] == [(4, {})] * RELOADS
    assert "check_failed" not in {event["event"] for event in life["events"]}
    (replica,) = life["status"].replicas
    if kernel := replica.kernel:
        assert (kernel.builds, kernel.conversions) == (1, RELOADS + 3)  # with the proof
    assert (kernel and kernel.method) == (None if case is DENSE else "RoundedFp8MoEMethod")


def test_after_them_it_equals_its_cold_start(life):
    assert life["scores"][-1] == life["scores"][0] != life["scores"][1]


def test_each_version_agrees_with_transformers_on_fp8_weights_and_not_on_bf16(case, life):
    for number in range(1, RELOADS + 1):
        served, plain = life["scores"][number], logprobs_of(version(case, number), SEQUENCE)
        rounded = logprobs_of(fp8.rounded_model(version(case, number)), SEQUENCE)
        assert distance(served, rounded) < 0.03 < distance(served, plain)


def test_the_ranks_round_their_shares_as_one_would_round_the_whole(case, life):
    layer = fp8.rounded_model(version(case, RELOADS)).model.layers[1]
    dense, experts = ([*map(torch.tensor, shares)] for shares in zip(*life["held"], strict=True))
    assert torch.cat(dense, 1).equal(layer.self_attn.o_proj.weight.float())
    if case is not DENSE:  # the kernel's layout permutes each expert's values
        held = torch.cat(experts, 0 if case.expert_parallel else 1).flatten(1)
        expected = layer.mlp.experts.down_proj.flatten(1).float()
        assert held.sort().values.equal(expected.sort().values)


def test_a_skipped_conversion_is_caught(case, life):
    assert f"{case.planted_in}: quant_method.round_weights did not run" in life["rejection"]
