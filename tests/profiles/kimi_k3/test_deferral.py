"""The miniature's runner and vLLM's both decide on deferral when they are constructed."""

from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import PropertyMock, patch

import pytest
import torch
import vllm
from vllm.model_executor import custom_op
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.experts import trtllm_mxfp4_moe as trtllm
from vllm.model_executor.layers.fused_moe.oracle import mxfp4 as mxfp4_oracle
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import mxfp4
from vllm.models.kimi_k3.nvidia import latent_moe_runner as upstream
from vllm.models.kimi_k3.nvidia import low_latency_gemm
from vllm.models.kimi_k3.nvidia.model import KimiRoutedOutputTransform
from vllm.models.kimi_k3.nvidia.ops.latent_moe_tail import KimiK3LatentMoETailOp
from vllm.utils.torch_utils import set_default_torch_dtype

from fleet.engine.audit.experts import watch_of
from fleet.profiles import PROFILES
from fleet.profiles.kimi_k3.miniature_plugin import (
    MiniatureMoEMethod,
    MiniatureQuantization,
)
from fleet.profiles.kimi_k3.miniature_vllm import MiniatureRunner
from tests.support.layers import CPU

pytestmark = pytest.mark.contract

K3 = PROFILES["kimi_k3"]
TOP_K, HIDDEN, LATENT = 4, 512, 256
each_runner = pytest.mark.parametrize("runner", [MiniatureRunner, upstream.LatentMoERunner])


def blackwell(sm100, experts):
    """The hardware: the GPU's family, its kernel oracle, its fabric and the tail's CuTe kernels."""
    platform = SimpleNamespace(
        is_cuda=lambda: True,
        is_device_capability_family=lambda _: sm100,
        current_device=lambda: CPU,
    )
    selection = mxfp4.Mxfp4MoeBackend.FLASHINFER_TRTLLM_MXFP4_MXFP8, experts

    def tail(self, contract, group):
        self.contract = contract

    yield patch.object(upstream, "current_platform", platform)
    yield patch.object(upstream, "get_symmetric_memory_topology", create=True)
    yield patch.object(mxfp4, "select_deepseek_v4_mxfp4_moe_backend", lambda _: selection)
    yield patch.object(KimiK3LatentMoETailOp, "__init__", tail)
    yield patch.dict(KimiK3LatentMoETailOp._instances)
    yield patch.object(torch.cuda, "Event")


@pytest.fixture
def build(worker):
    worker.model_config = SimpleNamespace(
        enable_sleep_mode=False, dtype=torch.bfloat16, is_moe=True, quantization_config=None
    )

    def build(runner, *, sm100=True, modular=False, latent=LATENT, shared=True, **topology):
        """One rank's MoE layer. `topology` stands for the other ranks."""
        make = FusedMoEParallelConfig.make
        kind = trtllm.TrtLlmMxfp4ExpertsModular if modular else trtllm.TrtLlmMxfp4ExpertsMonolithic

        def method(moe):
            if runner is upstream.LatentMoERunner or modular:
                return mxfp4.Mxfp4MoEMethod(moe)
            return MiniatureMoEMethod(moe)

        with ExitStack() as stack:
            for replacement in (
                *blackwell(sm100, kind),
                patch.dict(custom_op.op_registry_oot, clear=True),  # the miniature may be in it
                patch.object(MiniatureQuantization, "_make_moe_method", staticmethod(method)),
                patch.object(
                    FusedMoEParallelConfig,
                    "make",
                    lambda **sizes: replace(make(**sizes), **{"tp_size": 8, **topology}),
                ),
                set_default_torch_dtype(torch.bfloat16),
            ):
                stack.enter_context(replacement)
            up = KimiRoutedOutputTransform(RMSNorm(latent), ReplicatedLinear(latent, HIDDEN, False))
            return FusedMoEFactory(
                num_experts=8,
                top_k=TOP_K,
                hidden_size=latent,
                intermediate_size=2048,
                quant_config=MiniatureQuantization(),
                shared_experts=torch.nn.Identity() if shared else None,
                routed_output_transform=up,
                runner_cls=runner,
                is_sequence_parallel="sp_size" in topology,
                prefix="experts",
            )

    return build


def audited(layer, sm100=True, waived=False):
    model = torch.nn.ModuleDict({"experts": layer})
    violations, (status,) = K3.audit(model, sm100=sm100, waived=waived)
    return status, violations


def defers(layer, tokens=1):
    return layer._use_fused_path() and layer.moe_config.should_defer_moe_finalize(tokens)


@each_runner
@pytest.mark.parametrize("ranks", [8, 16])
def test_deferral_is_on_while_the_kernel_is_still_none(build, runner, ranks):
    layer = build(runner, tp_size=ranks)
    assert type(layer) is runner
    assert layer._quant_method.moe_kernel is None
    assert [defers(layer, tokens) for tokens in (0, 1, 128, 129)] == [False, True, True, False]
    assert layer._k3_latent_moe_tail_op.contract.experts_per_token == TOP_K
    status, violations = audited(layer)
    assert (status.on, violations) == (True, [])


def test_the_miniatures_tail_registers_its_warm_up_shapes(build):
    shapes = build(MiniatureRunner)._k3_latent_moe_tail_op.warm_up_shapes
    assert {(1, TOP_K), (128, TOP_K)} < shapes
    assert {top_k for _, top_k in shapes} == {0, TOP_K}


@each_runner
@pytest.mark.parametrize(
    ("guard", "reason"),
    [
        ({"modular": True}, "(TrtLlmMxfp4ExpertsModular) always finalize"),
        ({"tp_size": 4}, "TP 8 or 16, not 4"),
        ({"tp_size": 1}, "TP 8 or 16, not 1"),
        ({"dp_size": 2}, "parallelism"),
        ({"ep_size": 2}, "parallelism"),
        ({"pcp_size": 2}, "parallelism"),
        ({"sp_size": 2}, "parallelism"),
        ({"shared": False}, "no shared experts"),
        ({"latent": 144}, "pads the hidden size"),
    ],
)
def test_each_guard_turns_it_off_and_the_audit_agrees(build, runner, guard, reason):
    layer = build(runner, **guard)
    assert not defers(layer)
    status, violations = audited(layer)
    assert (status.on, violations) == (False, [])
    assert reason in status.reason


@each_runner
def test_a_kernel_that_reduces_its_own_output_turns_it_off(build, runner):
    with patch.object(runner, "_fused_output_is_reduced", PropertyMock(return_value=True)):
        layer = build(runner)
        assert not defers(layer)
        assert audited(layer)[0].reason == "the kernel reduces its own output"


def test_upstream_needs_sm100(build):
    layer = build(upstream.LatentMoERunner, sm100=False)
    status, violations = audited(layer, sm100=False)
    assert (defers(layer), violations) == (False, [])
    assert status.reason == "the fused tail needs an SM100 GPU"


def test_the_audit_catches_a_runner_that_asks_the_kernel(build):
    class AsksTheKernel(MiniatureRunner):
        def experts_can_defer(self):
            kernel = self._quant_method.moe_kernel
            return kernel is not None and kernel.is_monolithic

    layer = build(AsksTheKernel)
    status, [(name, attribute, problem)] = audited(layer)
    assert (status.on, name, attribute) == (
        False,
        "experts",
        "moe_config.use_deferred_moe_finalize",
    )
    assert problem.startswith("is off, although MiniatureExpertsMonolithic at TP8")
    assert audited(layer, waived=True) == (status, [])


def test_a_tail_warmed_up_for_another_top_k_cannot_be_waived(build):
    layer = build(MiniatureRunner)
    tail = layer._k3_latent_moe_tail_op
    tail.contract = tail.contract._replace(experts_per_token=0)
    assert audited(layer, waived=True)[1][0][2] == "was warmed up for top-0, not top-4"


def test_deferral_that_is_on_against_a_guard_cannot_be_waived(build):
    _, [(_, _, problem)] = audited(build(upstream.LatentMoERunner), sm100=False, waived=True)
    assert problem == "is on, although the fused tail needs an SM100 GPU"


def test_a_quantized_up_projection_calls_for_no_deferral(build):
    """vLLM 0.36 has this guard. Under 0.32, which lacks it, the audit objects."""
    layer = build(upstream.LatentMoERunner)
    layer.routed_output_transform.up_proj.quant_method = object()
    status, violations = audited(layer)
    assert "the up-projection is quantized" in status.reason
    assert defers(layer) == bool(violations) == vllm.__version__.startswith("0.32")


def test_k3s_low_latency_up_projection_is_not_a_quantized_one(build):
    layer = build(upstream.LatentMoERunner)
    method = low_latency_gemm.KimiK3LowLatencyLinearMethod
    layer.routed_output_transform.up_proj.quant_method = object.__new__(method)
    status, violations = audited(layer)
    assert (defers(layer), status.on, violations) == (True, True, [])


def test_the_audit_of_k3s_own_method_sees_a_skipped_conversion(build):
    def shuffled(**given):
        names = "w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale"
        return *(given[name].flip(-1) for name in names), None, None

    layer = build(upstream.LatentMoERunner).routed_experts
    with (
        patch.object(mxfp4_oracle, "_validate_mxfp4_experts_config", create=True),
        patch.object(mxfp4, "convert_weight_to_mxfp4_moe_kernel_format", shuffled),
        patch.object(torch.accelerator, "current_device_index", lambda: "cpu"),
    ):
        layer.quant_method.process_weights_after_loading(layer)
        watch = watch_of(layer, K3)
        layer.quant_method.process_weights_after_loading(layer)
        assert list(watch.after_load()) == []
        watch.before_load()
        with patch.object(layer.quant_method, "_setup_kernel"):
            layer.quant_method.process_weights_after_loading(layer)
    assert list(watch.after_load()) == [("quant_method._setup_kernel", "did not run")]
