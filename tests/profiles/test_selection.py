"""Our tables of kernels, against vLLM's own selection on a platform that poses as each GPU."""

import ast
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import util
from pathlib import Path
from typing import get_args
from unittest.mock import patch

import pytest
import torch
import vllm
from packaging.version import Version
from vllm.config import kernel
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    RoutingMethodType,
)
from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, unquantized
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from fleet import ConfigError
from fleet.engine.private import Fp8MoEMethod
from fleet.models import published
from fleet.plan import find_model
from fleet.plan.hardware import GPUS
from fleet.profiles import PROFILES, kimi_k3, selection
from fleet.profiles.fp8.methods import has_fp8_kernels
from fleet.profiles.selection import MOE_BACKENDS, Target
from tests.support.layers import cpu_backend, worker_context

pytestmark = pytest.mark.contract

VERSION = Version(vllm.__version__).release
KNOWN = get_args(getattr(kernel, "InTreeMoEBackend", kernel.MoEBackend))
IGNORED = {"marlin", "humming", "rdna3", "rdna3_int4_int8"}
"""For BF16 experts, vLLM may take these for `auto`. We refuse them, as they would do nothing."""
QWEN = published.find("Qwen/Qwen3-30B-A3B").shape
K3 = find_model(kimi_k3.PUBLISHED, for_planning=True).shape


@pytest.fixture(params=sorted({gpu.capability for gpu in GPUS.values()}))
def target(request):
    """The platform poses as this GPU, with the libraries of kernels that a CUDA build brings."""
    for backend in *unquantized.UnquantizedMoeBackend, *mxfp4.Mxfp4MoeBackend, *fp8.Fp8MoeBackend:
        oracle = sys.modules[backend.__module__]
        with suppress(ValueError):  # it is a placeholder
            oracle.backend_to_kernel_cls(backend)
    experts = [module for name, module in sys.modules.items() if ".fused_moe.experts." in name]
    libraries = "has_flashinfer", "has_humming", "has_triton_kernels", "is_deep_gemm_supported"
    capability = DeviceCapability(*divmod(request.param, 10))
    with cpu_backend(), worker_context(), ExitStack() as stack:
        platform = type(current_platform)
        stack.enter_context(patch.object(platform, "_enum", PlatformEnum.CUDA))
        stack.enter_context(
            patch.object(platform, "get_device_capability", lambda *_, **__: capability)
        )
        for module in experts:
            for name in [name for name in vars(module) if name.startswith(libraries)]:
                stack.enter_context(patch.object(module, name, lambda: True))
        yield Target(request.param, VERSION)


def layer(shape, ranks, **options):
    return FusedMoEConfig(
        num_experts=shape.experts,
        num_local_experts=shape.experts,
        num_logical_experts=shape.experts,
        experts_per_token=8,
        hidden_dim=shape.latent or shape.hidden,
        intermediate_size=shape.expert_width // ranks,
        device="cpu",
        in_dtype=torch.bfloat16,
        moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(),
        **{"activation": MoEActivation.SILU, "routing_method": RoutingMethodType.Renormalize}
        | options,
    )


def or_none(select, *arguments):
    try:
        return select(*arguments)
    except (ConfigError, ValueError):
        return None


def cut_out(module, *path):
    """A function of a module that imports only beside a GPU."""
    node = ast.parse(Path(util.find_spec(module).origin).read_text())
    for name in path:
        (node,) = (child for child in node.body if getattr(child, "name", "") == name)
    node.decorator_list = []
    names = {"DeviceCapability": DeviceCapability, "AttentionBackendEnum": AttentionBackendEnum}
    exec(f"from __future__ import annotations\n{ast.unparse(node)}", names)
    return names[node.name]


def runs(backend, capability):
    module, _, name = backend.get_path().rpartition(".")
    return cut_out(module, name, "supports_compute_capability")(None, capability)


def test_we_know_every_name_that_vllm_does():
    assert set(KNOWN) <= set(MOE_BACKENDS)
    assert set(KNOWN) == set(MOE_BACKENDS) or VERSION < (0, 36)
    assert set(AttentionBackendEnum.__members__) <= set(selection.ATTENTION_BACKENDS)


def test_bf16_experts_get_the_same_kernel_and_padding_or_are_refused_by_both(target):
    for name in set(KNOWN) - IGNORED:
        ours = or_none(selection.bf16_experts, "", {"moe_backend": name}, target)
        theirs = or_none(
            unquantized.select_unquantized_moe_backend, layer(QWEN, 2, moe_backend=name)
        )
        assert (name, ours and ours.name) == (name, theirs and theirs[0].name.lower())
        if ours:
            pad = unquantized.unquantized_round_up_hidden_size_and_intermediate_size
            assert pad(theirs[0], QWEN.hidden, 48)[1] == pytest.approx(48 * ours.padding(QWEN, 16))


@pytest.fixture
def fp8_hardware(target):
    """What a CUDA build's platform and operators say of this GPU."""
    supports_fp8 = cut_out("vllm.platforms.cuda", "CudaPlatformBase", "supports_fp8")
    platform, grouped = type(current_platform), lambda capability: capability >= 90
    with (
        patch.object(platform, "supports_fp8", classmethod(supports_fp8)),
        patch.object(torch.ops._C, "cutlass_group_gemm_supported", grouped, create=True),
    ):
        assert has_fp8_kernels() == current_platform.supports_fp8()
        yield


@pytest.mark.parametrize("whole_experts", [False, True])
def test_fp8_experts_get_the_same_kernel_or_are_refused_by_both(
    target, fp8_hardware, whole_experts
):
    engine = {"tensor_parallel_size": 2, "enable_expert_parallel": whole_experts}
    if not has_fp8_kernels():
        assert "held in BF16" in PROFILES["fp8"].kernels_on("", QWEN, engine, target).text
        return
    for name in set(KNOWN) - {"humming"}:  # which we refuse
        ours = or_none(PROFILES["fp8"].kernels_on, "", QWEN, engine | {"moe_backend": name}, target)
        moe = layer(QWEN, 2, moe_backend=name)
        moe.moe_parallel_config.use_ep = whole_experts
        theirs = or_none(lambda moe=moe: Fp8MoEMethod(moe=moe).fp8_backend)
        assert (name, bool(ours)) == (name, bool(theirs))
        if ours:
            assert f"experts on {theirs.name.lower().removeprefix('vllm_')}," in ours.text
    assert Fp8MoEMethod(moe=layer(QWEN, 2, has_bias=True)).fp8_backend.name == "TRITON"


@pytest.mark.skipif(not util.find_spec("humming"), reason="needs a CUDA build's kernel libraries")
def test_k3s_experts_get_the_same_kernel_or_are_refused_by_both(target):
    situ = {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0}
    situ |= {"activation": MoEActivation.SITU, "routing_method": RoutingMethodType.DeepSeekV3}
    engine = {"attention_backend": "any", "attention_config": {"mla_prefill_backend": None}}
    for name in KNOWN:
        ours = or_none(
            PROFILES["kimi_k3"].kernels_on, "", K3, engine | {"moe_backend": name}, target
        )
        moe = layer(K3, 8, moe_backend=name, **situ)
        theirs = or_none(mxfp4.select_deepseek_v4_mxfp4_moe_backend, moe)
        assert (name, bool(ours)) == (name, bool(theirs))
        if ours:
            chosen = theirs[0].name.lower().partition("_mxfp4")[0].replace("deepgemm", "deep_gemm")
            assert f"experts on {chosen}," in ours.text


def test_only_blackwell_runs_k3s_attention(target):
    backend = AttentionBackendEnum[kimi_k3.ATTENTION]
    assert runs(backend, current_platform.get_device_capability()) == (
        target.generation == selection.BLACKWELL
    )


@pytest.mark.parametrize("latent", [False, True])
def test_attention_is_the_first_in_vllms_order_that_the_gpu_runs(target, latent):
    capability = current_platform.get_device_capability()
    order = cut_out("vllm.platforms.cuda", "_get_backend_priorities")(latent, capability)
    ours = AttentionBackendEnum[selection.attention(replace(QWEN, latent_kv=latent), {}, target)]
    assert ours == next(backend for backend in order if runs(backend, capability))
