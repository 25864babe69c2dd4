"""Our `Engine` on vLLM's GPU worker, with CPU tensors. See tests/support/rehearsal."""

from typing import NamedTuple

import pytest
from vllm.v1.kv_cache_layout import KVCacheLayout

from fleet.engine import canary
from fleet.plan import installed
from tests.support.models import distance, load, logprobs_of, perturbed, save, tiny_model
from tests.support.rehearsal import kimi_k3, rehearse

pytestmark = [
    pytest.mark.contract,
    pytest.mark.engine,
    pytest.mark.skipif(
        installed.vllm_version().startswith("0.32"), reason="it needs the cu13 extra"
    ),
]

FLASH = {"attention_backend": "FLASH_ATTN"}  # a B200's default has no stand-in
# 192 is what each of four ranks holds of an expert of Qwen3-30B-A3B. Some kernels pad it.
MOE = {"hidden_size": 512, "head_dim": 64, "norm_topk_prob": True}
SHARE = 192


class Case(NamedTuple):
    model: str
    gpu: str
    profile: str
    ranks: int
    kernel: tuple[str, str] | None
    """The MoE method and the experts that vLLM should choose."""
    fault: str


CASES = {
    "llama": Case("llama", "H100", "bf16", 1, None, "layer"),
    "bf16-H100": Case(
        "qwen3_moe", "H100", "bf16", 1, ("Bf16MoEMethod", "FlashInferCuteDSLSm90Experts"), "layer"
    ),
    "bf16-B200": Case(
        "qwen3_moe", "B200", "bf16", 1, ("Bf16MoEMethod", "TrtLlmBf16ExpertsMonolithic"), "kernel"
    ),
    "fp8-H100": Case(
        "qwen3_moe", "H100", "fp8", 2, ("Fp8MoEMethod", "TritonOrCutlassExperts"), "kernel"
    ),
    "nvfp4-H100": Case(
        "qwen3_moe", "H100", "nvfp4", 4, ("Nvfp4MoEMethod", "FlashInferCuteDSLSm90Experts"), "layer"
    ),
    "nvfp4-B200": Case(
        "qwen3_moe",
        "B200",
        "nvfp4",
        4,
        ("Nvfp4OnlineMoEMethod", "TrtLlmNvFp4ExpertsMonolithic"),
        "kernel",
    ),
    "kimi_k3": Case(
        "kimi_k3",
        "B200",
        "kimi_k3",
        8,
        ("Mxfp4MoEMethod", "TrtLlmMxfp4ExpertsMonolithic"),
        "loader",
    ),
}
LOADS = "cold", "changed", "back", "woken"


def checkpoint(case, seed, folder):
    if case.model == "kimi_k3":
        return kimi_k3.save(seed, folder)
    sizes = MOE | {"moe_intermediate_size": SHARE * case.ranks} if case.kernel else {}
    return save(perturbed(tiny_model(case.model, seed, **sizes), 0.2, 2 + seed), folder)


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    return {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm"))}


@pytest.fixture(scope="module")
def life_of(tmp_path_factory, variables):
    """Each case is rehearsed once."""
    lives = {}

    def life_of(name):
        if name not in lives:
            case = CASES[name]
            folders = [checkpoint(case, seed, tmp_path_factory.mktemp(name)) for seed in (0, 1)]
            pool = {"profile": case.profile, "tensor_parallel": case.ranks}
            # K3's own loader reads from the disk straight into a GPU.
            engine = {"load_format": "auto"} if name == "kimi_k3" else FLASH
            config = {"model": folders[0], "pools": {"a": pool}, "engine": engine}
            seen = rehearse("life", case.gpu, config, variables, *folders, case.fault)
            lives[name] = seen | {"folders": folders}
        return lives[name]

    return life_of


each_case = pytest.mark.parametrize("name", CASES)


@each_case
def test_no_sound_load_is_refused(life_of, name):
    for version, step in enumerate(LOADS):
        seen = life_of(name)[step]
        assert (seen["findings"].faults, seen["findings"].violations) == ({}, ())
        assert canary.defect(seen["probe"], version) is None


@each_case
def test_a_publish_gives_the_bits_that_vllms_own_cold_start_gave(life_of, name):
    cold, changed, back = (life_of(name)[step] for step in LOADS[:3])
    kept = [at for at, digest in changed["digest"].items() if digest == cold["digest"][at]]
    assert [at for at in kept if cold["parameter"][at] and "input_scale" not in at[1]] == []
    assert not canary.identical(changed["probe"], cold["probe"])
    assert back["digest"] == cold["digest"]
    assert canary.identical(back["probe"], cold["probe"])


@each_case
def test_a_sleep_loses_every_parameter_and_the_waking_load_brings_it_back(life_of, name):
    changed, asleep, woken = (life_of(name)[step] for step in ("changed", "asleep", "woken"))
    assert [at for at, lost in asleep["lost"].items() if asleep["parameter"][at] and not lost] == []
    assert woken["digest"] == changed["digest"]
    assert canary.identical(woken["probe"], changed["probe"])


@each_case
def test_no_tensor_moves(life_of, name):
    cold, *later = (life_of(name)[step]["address"] for step in LOADS)
    assert later == [cold] * 3


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name].kernel])
def test_the_gpus_kernel_is_chosen_and_every_load_converts_for_it(life_of, name):
    kernel = life_of(name)["woken"]["findings"].kernel
    assert (kernel.method, kernel.experts) == CASES[name].kernel
    loads = 7  # the cold start, the three of its proof, and three publishes
    assert (kernel.builds, kernel.conversions) == (loads if name == "kimi_k3" else 1, loads)


def test_kimi_k3_defers_its_finalization(life_of):
    assert all(life_of("kimi_k3")[step]["findings"].kernel.deferral.on for step in LOADS)


def test_a_tied_llama_answers_as_transformers_does(life_of):
    life = life_of("llama")
    assert life["model"] == ["TransformersForCausalLM"]
    models = list(map(load, life["folders"]))
    for index, step in enumerate(LOADS):
        (sample,) = life[step]["probe"]
        right, wrong = (
            distance(sample.logprobs, logprobs_of(model, sample.sequence)[-canary.TOKENS :])
            for model in (models[index % 2], models[1 - index % 2])
        )
        assert right < 0.03 and wrong > 0.3


@each_case
def test_weights_that_differ_from_their_sums_are_caught(life_of, name):
    assert [*life_of(name)["misread"].faults] == ["digests"]


@each_case
def test_a_fault_planted_in_a_waking_load_is_caught(life_of, name):
    findings = life_of(name)["planted"]
    said = " ".join([*findings.faults.values(), *map(str, findings.violations)])
    expected = {
        "layer": "was not written by the load",
        "kernel": "moe_kernel was rebuilt",
        "loader": "was never consumed",
    }
    assert expected[CASES[name].fault] in said


@pytest.mark.parametrize(
    ("layout", "extensible"), [*((layout.name, True) for layout in KVCacheLayout), ("LBNHC", False)]
)
def test_a_reload_wipes_the_kv_cache_and_touches_no_unmapped_page(
    tiny_llama, variables, layout, extensible
):
    engine = FLASH | {"enable_extensible_kv_cache": extensible}
    config = {"model": tiny_llama, "pools": {"a": {}}, "engine": engine}
    seen = rehearse("wipe", "H100", config, variables | {"VLLM_KV_CACHE_LAYOUT": layout})
    assert (seen["layout"], seen["unmapped"] > 0, seen["left"]) == (layout, extensible, [0, 0])
