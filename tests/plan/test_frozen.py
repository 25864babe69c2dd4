import json
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme

from fleet import ConfigError
from fleet.config import load_config
from fleet.plan import demand, installed, kernels, make_plan
from tests.support.sizes import DEFAULT_SIZES

DISTILL = "train.algorithm=distill"


@pytest.fixture
def plan(tiny_llama, tmp_path):
    def plan(*overrides, **sizes):
        (tmp_path / "config.json").write_text(json.dumps(DEFAULT_SIZES | sizes))
        (tmp_path / "model.safetensors").touch()
        pools = {"a": {}, "judge": {"model": str(tmp_path)}}
        return make_plan(load_config({"model": tiny_llama, "pools": pools}, overrides))

    return plan


def test_it_is_sized_by_its_own_model_and_has_no_room_for_an_adapter(plan):
    planned = kernels.choose(plan("device=cuda", "pools.judge.tensor_parallel=3"), 90)
    policy, judge = planned.pools
    assert judge.weight_bytes == pytest.approx(270e6, rel=0.01) and policy.weight_bytes < 1e6
    adapted = kernels.choose(
        plan("device=cuda", "pools.judge.tensor_parallel=3", "lora.rank=8"), 90
    )
    assert demand.of_replica(adapted, adapted.pools[1]) == demand.of_replica(planned, judge)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("pools.judge.model=nowhere/at/all", "pools.judge.model: cannot use"),
        ("pools.judge.model=''", "pools.judge.model: is empty"),
        ("pools.a.model=other", "none serves the top-level model"),
        ("pools.judge.tensor_parallel=2", "9 attention heads"),
        ("pools.judge.profile=nvfp4", "the model has none"),
        ("pools.judge.chat_template_kwargs.tokenize=true", "judge.chat_template_kwargs.tokenize"),
        ("pools.a.chat_template_kwargs.enable_thinking=true", "is for a frozen pool"),
        ("pools.a.engine.mm_processor_kwargs.max_pixels=9", "set it in the top-level engine"),
        ("pools.a.engine.enable_expert_parallel=true", "the model has none"),
        ("train.pool=judge", "train.pool: judge is frozen"),
        ("serve.pool=judge", "serve.pool: judge is frozen"),
        ("recovery.min_replicas=2", "only 1 in all"),
        ("train.teacher=judge", "only for train.algorithm=distill"),
        ("train.samples=1", "train.samples: must be from 2"),
        ("weights.frozen=[visual.*]", "matches no tensor"),
        (f"{DISTILL} train.teacher=a", "expected a frozen pool, one of judge"),
        (f"{DISTILL} pools.b.model=other", "one of judge, b"),
        (f"{DISTILL} pools.judge.model=null", "distill needs a teacher"),
    ],
)
def test_what_cannot_work_is_refused(plan, overrides, message):
    with pytest.raises(ConfigError, match=message):
        plan(*overrides.split())


def test_a_shared_context_must_fit_its_model(plan):
    with pytest.raises(ConfigError, match="max_model_len: set it"):
        plan("engine.max_model_len=512", max_position_embeddings=256)
    plan(
        "engine.max_model_len=512",
        "pools.judge.engine.max_model_len=256",
        max_position_embeddings=256,
    )


INT4 = {"config_groups": {"all": {"weights": {"num_bits": 4}}}, "format": "pack-quantized"}


@pytest.mark.parametrize(
    ("stored", "bytes_each"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 1),
        ({"quant_method": "awq", "bits": 4}, 0.53),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 0.53),
        ({"quant_method": "compressed-tensors", **INT4}, 0.53),
        ({"quant_method": "torchao"}, 2),
    ],
)
def test_a_quantized_checkpoint_is_planned_at_its_own_size(plan, stored, bytes_each):
    judge = kernels.choose(plan("device=cuda", quantization_config=stored), 90).pools[1]
    embeddings, decoder = 28.3e6, 106.2e6
    assert judge.weight_bytes == pytest.approx(2 * embeddings + bytes_each * decoder, rel=0.01)


def test_a_format_that_vllm_cannot_read_is_refused(plan):
    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(ConfigError, match=r"judge\.model: vLLM cannot read .* bitsandbytes"):
        plan(architectures=["LlamaForCausalLM"], quantization_config=stored)
    assert plan(architectures=["LlamaForCausalLM"], quantization_config={"quant_method": "AWQ"})


def compressed(preset, layout):
    scheme = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": scheme}}


FP8, MODELOPT = (
    {"quant_method": "fp8", "activation_scheme": "dynamic"},
    {"quant_method": "modelopt"},
)
GPTQ = {"quant_method": "gptq", "group_size": 128, "desc_act": False, "sym": True}
FORMATS = [
    ("fp8", FP8),
    ("fp8", FP8 | {"weight_block_size": [128, 128]}),
    ("awq", {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}),
    *(("gptq", GPTQ | {"bits": bits}) for bits in (3, 4, 8)),
    ("modelopt", MODELOPT | {"quant_algo": "FP8"}),
    ("modelopt_fp4", MODELOPT | {"quant_algo": "NVFP4", "group_size": 16}),
    ("modelopt_mxfp8", MODELOPT | {"quant_algo": "MXFP8"}),
    ("compressed-tensors", compressed("W8A8", "int-quantized")),
    ("compressed-tensors", compressed("W4A16", "pack-quantized")),
    ("compressed-tensors", compressed("W8A16", "pack-quantized")),
    ("compressed-tensors", compressed("FP8_DYNAMIC", "float-quantized")),
    ("compressed-tensors", compressed("FP8_BLOCK", "float-quantized")),
    ("compressed-tensors", compressed("NVFP4", "nvfp4-pack-quantized")),
    ("compressed-tensors", compressed("MXFP4A16", "mxfp4-pack-quantized")),
]


@pytest.mark.skipif(not installed.is_x86_without_amx(), reason="other CPUs have other kernels")
@pytest.mark.parametrize(("method", "stored"), FORMATS)
def test_on_a_cpu_a_format_is_refused_if_vllm_cannot_load_it_there(plan, worker, method, stored):
    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.model_executor.layers.quantization import get_quantization_config

    llama = SimpleNamespace(model_type="llama")
    worker.model_config = SimpleNamespace(dtype=torch.bfloat16, hf_text_config=llama)
    checkpoint = {"architectures": ["LlamaForCausalLM"], "quantization_config": stored}
    assert plan("device=cuda", **checkpoint)
    try:
        config = get_quantization_config(method).from_config(stored)
        layer = ColumnParallelLinear(256, 256, bias=False, quant_config=config, prefix="a.b")
        for parameter in layer.parameters():
            parameter.data.fill_(parameter.dtype != torch.int32)
        layer.quant_method.process_weights_after_loading(layer)
    except (ValueError, RuntimeError):
        with pytest.raises(ConfigError, match=r"judge\.model: to run its .* vLLM needs a GPU"):
            plan(**checkpoint)
    else:
        assert plan(**checkpoint)


def test_on_a_cpu_nvfp4_is_refused_wherever_the_checkpoint_names_it(plan, tmp_path):
    llama, mixed = {"architectures": ["LlamaForCausalLM"]}, compressed("NVFP4", "mixed-precision")
    mixed["config_groups"]["a"]["format"] = "nvfp4-pack-quantized"
    with pytest.raises(ConfigError, match="nvfp4 weights, vLLM needs a GPU"):
        plan(**llama, quantization_config=mixed)
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert plan("device=cuda", **llama).pools[1].model.shape.weight_bits == 4
    with pytest.raises(ConfigError, match="nvfp4 weights, vLLM needs a GPU"):
        plan(**llama)


def test_on_a_cpu_quantized_experts_need_amx(plan, monkeypatch):
    moe = {"architectures": ["GptOssForCausalLM"], "num_local_experts": 4}
    monkeypatch.setattr(installed, "is_x86_without_amx", lambda: False)
    assert plan(**moe, quantization_config={"quant_method": "mxfp4"})
    monkeypatch.setattr(installed, "is_x86_without_amx", lambda: True)
    with pytest.raises(ConfigError, match="mxfp4 weights, vLLM needs a GPU, or a CPU with AMX"):
        plan(**moe, quantization_config={"quant_method": "mxfp4"})


def test_trust_in_its_code_is_not_trust_in_the_policys(plan):
    assert not plan("pools.judge.engine.trust_remote_code=true").trusts_remote_code
    assert plan("engine.trust_remote_code=true").trusts_remote_code
