import pytest

from fleet import ConfigError
from fleet.cli.check import print_plan
from fleet.config import load_config
from fleet.plan import installed, make_plan, memory

K3, MINIATURE = "configs/kimi_k3_tp8.yaml", "configs/kimi_k3_tp8_cpu.yaml"


def plan(config, *overrides):
    return make_plan(load_config(config, overrides), to_start=False)


def test_the_estimate_is_close_to_the_published_size():
    shape = plan(K3).model.shape
    assert shape.parameters == pytest.approx(2.8e12, rel=0.01)
    assert memory.weights(shape) == pytest.approx(1.56e12, rel=0.01)


def test_check_says_where_it_fits(capsys):
    print_plan(plan(K3))
    lines = capsys.readouterr().out.splitlines()
    assert any("8 x B300" in line and ": fits" in line for line in lines)
    assert any("8 x B200" in line and "does not fit" in line for line in lines)


def test_a_kv_cache_of_a_set_size_counts(capsys):
    print_plan(plan(K3, "engine.kv_cache_memory_bytes=200000000000"))
    assert ": fits" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "override", "outcome"),
    [
        (K3, "seed=0", "on (TrtLlmMxfp4ExpertsMonolithic at TP8"),
        (K3, "pools.rollout.tensor_parallel=4", "off (the fused tail needs TP 8 or 16, not 4)"),
        (K3, "engine.moe_backend=marlin", "off (the experts (marlin) always finalize)"),
        (K3, "engine.moe_backend=FlashInfer-TRTLLM", "on (TrtLlmMxfp4ExpertsMonolithic"),
        (K3, "engine.kernel_config.moe_backend=marlin", "off (the experts (marlin)"),
        (K3, "engine.enable_expert_parallel=true", "off (expert, data"),
        (MINIATURE, "seed=0", "on (MiniatureExpertsMonolithic at TP8"),
        (MINIATURE, "pools.rollout.tensor_parallel=2", "off (the fused tail needs TP 8"),
    ],
)
def test_check_predicts_deferral_and_names_the_guard(capsys, config, override, outcome):
    print_plan(plan(config, override))
    assert f"finalization will be {outcome}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "override", "message"),
    [
        (K3, "engine.enable_dbo=true", "engine.enable_dbo: .*micro-batching"),
        (K3, "pools.rollout.engine.ubatch_size=2", "rollout.engine.ubatch_size: .*micro-batching"),
        (K3, "engine.language_model_only=false", "engine.language_model_only: .*vision tower"),
        (K3, "engine.attention_config.backend=FLASHMLA", "attention_config.backend: .*instead"),
        (K3, "engine.kernel_config=null", "engine.kernel_config: expected a mapping"),
        (K3, "engine.attention_config=[1]", "engine.attention_config: expected a mapping"),
        (K3, "engine.moe_backend=[1]", "engine.moe_backend: expected a name"),
        (K3, "engine.kernel_config.moe_backend=null", "kernel_config.moe_backend: expected a name"),
        (K3, "device=cpu", "device: Kimi K3 has no CPU path.*kimi-k3-miniature"),
        (K3, "train.steps=1", "train: the built-in trainer cannot hold"),
        (K3, "pools.rollout.profile=bf16", "profile: bf16 needs an unquantized.*Use kimi_k3"),
        (MINIATURE, "device=cuda", "device: the miniature runs on a CPU only"),
        (MINIATURE, "engine.enable_expert_parallel=true", "holds every expert"),
    ],
)
def test_what_cannot_work_names_its_key(config, override, message):
    with pytest.raises(ConfigError, match=message):
        plan(config, override)


def test_the_profile_refuses_another_model(tiny_moe):
    with pytest.raises(ConfigError, match="kimi_k3 needs K3's latent MoE"):
        plan(MINIATURE, f"model={tiny_moe}", "pools.rollout.tensor_parallel=2")


def test_a_gpu_needs_the_newer_vllm(monkeypatch):
    monkeypatch.setattr(installed, "vllm_version", lambda: "0.32.0")
    with pytest.raises(ConfigError, match=r"profile: .*needs vLLM 0\.35 .*not 0\.32\.0.*constants"):
        plan(K3)


def test_it_may_sleep_since_the_vllm_whose_tail_fusion_cannot_is_refused(monkeypatch):
    assert plan(K3, "colocate=true").pools[0].engine["enable_sleep_mode"]
    monkeypatch.setattr(installed, "vllm_version", lambda: "0.32.0")
    with pytest.raises(ConfigError, match="needs vLLM"):
        plan(K3, "colocate=true")
