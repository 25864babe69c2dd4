import json
from dataclasses import replace

import pytest

from fleet import ConfigError
from fleet.config import load_config
from fleet.models import published
from fleet.plan import kernels, make_plan
from fleet.plan.hardware import GPUS
from fleet.profiles import PROFILES
from fleet.profiles.selection import Target

DENSE, MOE = "Qwen/Qwen3-1.7B", "Qwen/Qwen3-30B-A3B"


def pool_on(gpu, model, *overrides):
    config = {"model": model, "device": "cuda", "pools": {"a": {"profile": "fp8"}}}
    plan = make_plan(load_config(config, overrides), to_start=False)
    return kernels.choose(plan, GPUS[gpu].capability).pools[0]


@pytest.mark.parametrize(
    ("gpu", "model", "overrides", "expected"),
    [
        ("L4", DENSE, [], "FP8 layers (fp8_per_channel) on cutlass, and attention on FLASH_ATTN"),
        ("L4", MOE, [], "FP8 experts on triton,"),
        ("H100", MOE, [], "FP8 experts on cutlass,"),
        ("B200", MOE, ["engine.moe_backend=triton"], "FP8 experts on triton,"),
        ("A100-80GB", DENSE, [], "held in BF16, since FP8 kernels need SM89"),
        ("A100-80GB", MOE, [], "held in BF16, with the experts on triton,"),
    ],
)
def test_the_kernels_follow_the_gpu(gpu, model, overrides, expected):
    assert expected in pool_on(gpu, model, *overrides).kernels


@pytest.mark.parametrize(
    ("gpu", "override", "message"),
    [
        ("L4", "moe_backend=cutlass", "cutlass needs SM90 .* Use one of auto, triton"),
        ("H100", "moe_backend=deep_gemm", "cannot run FP8 experts. These can: triton, cutlass"),
        ("H100", "moe_backend=humming", "cannot run FP8 experts"),
        ("A100-80GB", "moe_backend=cutlass", "cannot run BF16 experts"),
        ("H100", "linear_backend=marlin", "linear_backend auto or cutlass, not marlin"),
        ("H100", "kernel_config.linear_backend=humming", "not humming"),
        ("H100", "kernel_config.linear_backend_per_quant.fp8_w8a8=marlin", "not marlin"),
    ],
)
def test_a_kernel_that_cannot_work_is_refused(gpu, override, message):
    with pytest.raises(ConfigError, match=f"pools.a: .*{message}"):
        pool_on(gpu, MOE, f"engine.{override}")


def test_cutlass_takes_no_share_of_an_expert_that_is_out_of_line():
    def text(**engine):
        shape = replace(published.find(MOE).shape, expert_width=1408)
        engine["tensor_parallel_size"] = 16
        return PROFILES["fp8"].kernels_on("a", shape, engine, Target(90, (0, 36))).text

    with pytest.raises(ConfigError, match=r"an expert \(88\) .* Set engine.moe_backend=triton"):
        text()
    assert "on triton" in text(moe_backend="triton")
    assert "experts on cutlass" in text(enable_expert_parallel=True)


def test_experts_without_a_gate_run_on_triton():
    pool = pool_on("H100", MOE)
    ungated = replace(pool.model.shape, mlp_matrices=2)
    chosen = PROFILES["fp8"].kernels_on("pools.a", ungated, pool.engine, Target(90, (0, 36)))
    assert "experts on triton" in chosen.text


def test_gpt_oss_is_refused_only_where_vllms_own_method_would_load_it():
    shape = replace(published.find(MOE).shape, model_type="gpt_oss")
    assert PROFILES["fp8"].kernels_on("a", shape, {}, Target(80, (0, 36))).expert_scale == 1
    with pytest.raises(ConfigError, match="cannot load gpt-oss"):
        PROFILES["fp8"].kernels_on("a", shape, {}, Target(90, (0, 36)))


def test_a_checkpoint_that_is_already_quantized_is_refused(tmp_path):
    config = published.CONFIGS[DENSE] | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(ConfigError, match="fp8 needs an unquantized checkpoint"):
        pool_on("H100", tmp_path)


@pytest.mark.parametrize("model", [DENSE, MOE])
def test_all_but_the_embeddings_shrink_by_half_where_there_are_fp8_kernels(model):
    shape = published.find(model).shape
    assert pool_on("A100-80GB", model).weight_bytes == 2 * shape.parameters
    scales = pool_on("H100", model).weight_bytes - (2 * shape.parameters - shape.decoder_parameters)
    assert 0 < scales < 0.005 * shape.decoder_parameters
