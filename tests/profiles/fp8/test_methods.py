"""Both kinds of FP8 method in vLLM's real models, and the faults of upstream's that we mend."""

import pickle
from contextlib import nullcontext
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
import vllm
from vllm import AsyncEngineArgs
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.online.fp8 import Fp8PtpcOnlineMoEMethod
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.utils import set_weight_attrs
from vllm.utils.torch_utils import set_default_torch_dtype

from fleet.engine import lora, private
from fleet.engine.audit import Audit
from fleet.engine.transfer import StoreTransferEngine
from fleet.profiles import EVERY_PROFILE, PROFILES
from fleet.profiles.fp8.methods import Fp8Config
from fleet.sync.export import Exporter
from tests.support import fp4, fp8
from tests.support.layers import CPU, MoEBlock, worker_context
from tests.support.models import perturbed, save, tiny_model
from tests.support.weights import staged

pytestmark = pytest.mark.contract

FP8 = PROFILES["fp8"]
ON_0_32 = vllm.__version__.startswith("0.32")
WITH_LORA = lora.engine_arguments(4)
MODELS = {
    "llama": {"attention_bias": True, "intermediate_size": 136},  # which CUTLASS has to pad
    "qwen3_moe": {},
}


@pytest.fixture(autouse=True)
def _as_in_a_worker(monkeypatch, _process_groups):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    import_module("fleet.engine.worker")
    # vLLM 0.36 runs Llama on transformers' own class, which this would alter for all later tests.
    backend = "vllm.model_executor.models.transformers.base"
    monkeypatch.setattr(f"{backend}.support_torch_compile", lambda **_: lambda cls: cls)


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    def saved(kind, seed):
        model = perturbed(tiny_model(kind, seed, **MODELS[kind]), 0.2, seed)
        return save(model, tmp_path_factory.mktemp(kind))

    return {kind: [saved(kind, seed) for seed in (0, 1)] for kind in MODELS}


def configured(folder, **options):
    options |= EVERY_PROFILE | FP8.fixed
    arguments = AsyncEngineArgs(str(folder), enforce_eager=True, **options)
    return worker_context(arguments.create_engine_config())


def cold_start(folder, **options):
    with configured(folder, **options) as config:
        model = get_model(vllm_config=config)
        if config.lora_config:
            manager = LRUCacheWorkerLoRAManager(config, CPU, model.embedding_modules)
            manager.create_lora_manager(model, config)
        return model, config


class Started:
    def __init__(self, folder, **options):
        self.model, self.config = cold_start(folder, **options)
        self.audit, self._exporter = Audit(self.model, CPU, FP8), Exporter(folder)

    def reload(self, folder, **options):
        config = self.config
        transfer = StoreTransferEngine(config.weight_transfer_config, config, CPU, self.model)
        with worker_context(config), staged(self._exporter, folder) as image:
            self.audit.before_load()
            transfer.start_weight_update()
            update = [*image.paths.values()], image.sums.tobytes(), pickle.dumps(image.layout)
            transfer.receive_weights(transfer.update_info_cls(*update))
            transfer.finish_weight_update()
        assert (transfer.faults(), transfer.recording.whole) == ([], {})
        return self.audit.after_load(**options)


@pytest.mark.engine
@pytest.mark.parametrize("hardware", [nullcontext, fp8.hopper])
@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("qwen3_moe", WITH_LORA)])
def test_a_reload_passes_the_audit_and_equals_a_cold_start(versions, kind, options, hardware):
    first, second = versions[kind]
    with hardware():
        started = Started(first, **options)
        assert [started.reload(folder) for folder in (first, second)] == [[], []]
        cold = cold_start(second, **options)[0].state_dict()
    watched = started.audit.layers.values()
    assert len(watched) == (8 if kind == "llama" else 6)
    assert {(w.counts["builds"], w.counts["conversions"]) for w in watched} == {(1, 3)}
    for name, tensor in started.model.state_dict().items():
        fp4.assert_same_bits(tensor, cold[name])


@pytest.mark.engine
def test_the_portable_layers_hold_what_vllms_own_decode_to(versions):
    folder = versions["qwen3_moe"][0]
    with patch.object(private.Bf16MoEMethod, "process_weights_after_loading"):  # it would reorder
        portable = cold_start(folder)[0].state_dict()
    with fp8.hopper():
        native = cold_start(folder)[0].state_dict()
    assert sum(name.endswith("weight_scale") for name in native) == 8
    for name, tensor in portable.items():
        expected = native[name].float()
        if (scales := native.get(f"{name}_scale")) is not None:
            expected = (expected.t() if expected.ndim == 2 else expected) * scales
        fp4.assert_same_bits(tensor, expected.to(tensor.dtype))


@pytest.mark.engine
@pytest.mark.parametrize(
    ("layer", "skipped"),
    [
        ("self_attn.o_proj", "round_weights"),
        ("self_attn.qkv_proj", "process_weights_after_loading"),
        ("mlp.experts.routed_experts", "round_weights"),
    ],
)
def test_a_skipped_conversion_is_caught(versions, layer, skipped):
    first, second = versions["qwen3_moe"]
    started, name = Started(first), f"model.layers.1.{layer}"
    setattr(started.model.get_submodule(name).quant_method, skipped, lambda _: None)
    assert started.reload(second) == [(name, "quant_method.round_weights", "did not run")]
    assert started.reload(second, left_alone={name}) == []


@pytest.mark.parametrize(
    ("prefix", "quantized"),
    [
        ("model.layers.0.mlp.gate_up_proj", True),
        ("language_model.model.layers.0.mlp.shared_expert.gate_proj", True),
        ("model.layers.0.mlp.gate", False),
        ("model.layers.0.mlp.shared_expert_gate", False),
        ("model.layers.0.block_sparse_moe.router.layer", False),
        ("model.layers.0.self_attn.fused_qkv_a_proj", False),
        ("model.layers.0.self_attn.kv_b_proj", True),
        ("visual.blocks.0.attn.qkv", False),
        ("model.vision_model.encoder.layers.0.mlp.fc1", False),
        ("multi_modal_projector.linear_1", False),
    ],
)
def test_which_layers_stay_in_bf16(worker, prefix, quantized):
    layer = ReplicatedLinear(16, 16, quant_config=Fp8Config(), prefix=prefix)
    assert ("Fp8" in type(layer.quant_method).__name__) == quantized


def test_a_mamba_layer_with_more_ranks_than_groups_is_loaded(tmp_path, monkeypatch):
    from vllm.model_executor.layers import linear
    from vllm.model_executor.layers.mamba import mamba_mixer2

    with configured(save(tiny_model("granitemoehybrid"), tmp_path)), fp8.hopper():
        for module in linear, mamba_mixer2:
            monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: 2)
        sizes = {"n_groups": 1, "num_heads": 8, "head_dim": 32}
        mixer = mamba_mixer2.MambaMixer2(
            128, 16, 4, 256, True, False, **sizes, quant_config=Fp8Config(), prefix="0.mixer"
        )
        mixer.in_proj.weight.weight_loader(mixer.in_proj.weight, torch.ones(552, 128))
    assert not mixer.in_proj.weight.is_meta and (mixer.in_proj.weight == 1).all()


def reloaded_block(method, plant=lambda _: None):
    with fp8.hopper():
        block = MoEBlock(method, Fp8Config)
        block.cold_start()
        plant(block.method)
        audit = Audit(block, CPU, FP8)
        audit.before_load()
        block.reload(1)
    return audit, {attribute: problem for _, attribute, problem in audit.after_load()}


def test_scales_that_a_kept_kernel_does_not_share_with_its_layer_are_caught(worker):
    def unshare(method):
        method.moe_quant_config._w2.scale = method.moe_quant_config.w2_scale.clone()

    _, found = reloaded_block(private.Fp8MoEMethod, unshare)
    assert [*found] == ["quant_method.moe_quant_config.w2_scale"]


def test_upstream_still_rebuilds_its_kernel(worker):
    """When this fails, upstream is mended, and Fp8MoEMethod's `_setup_kernel` can go."""
    audit, found = reloaded_block(Fp8PtpcOnlineMoEMethod)
    assert audit.kernels()[0]["builds"] == 2
    assert any("ab_strides1" in attribute for attribute in found) == ON_0_32


@pytest.mark.skipif(not ON_0_32, reason="0.36 is mended")
def test_upstream_still_fails_on_a_layer_that_it_has_to_pad(versions):
    cutlass = "vllm.model_executor.kernels.linear.scaled_mm.cutlass"
    with configured(versions["llama"][0]), fp8.hopper(), set_default_torch_dtype(torch.bfloat16):
        layer = ReplicatedLinear(16, 8, bias=False, quant_config=Fp8Config())
        with (
            patch(f"{cutlass}.set_weight_attrs", set_weight_attrs),
            pytest.raises(AssertionError, match="weight_loader"),
        ):
            layer.weight.weight_loader(layer.weight, torch.ones(8, 16))
