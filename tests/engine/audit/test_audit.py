"""The audit on vLLM's real layers: each builds its kernel once, and converts at every load."""

from unittest.mock import patch

import pytest
import torch
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.online.nvfp4 import Nvfp4OnlineMoEMethod

from fleet.engine import private
from fleet.engine.audit import Audit
from fleet.engine.private import Bf16MoEMethod
from fleet.profiles import PROFILES
from fleet.profiles.nvfp4.moe import Nvfp4MoEMethod
from tests.support.layers import CPU, MoEBlock, blackwell

pytestmark = pytest.mark.contract

CONVERSIONS = {
    Bf16MoEMethod: "_setup_kernel",
    Nvfp4MoEMethod: "round_weights",
    Nvfp4OnlineMoEMethod: "_quantize_weights",
}
each_method = pytest.mark.parametrize("method", CONVERSIONS)


@pytest.fixture(autouse=True)
def hardware(worker):
    with blackwell():
        yield


def started(method):
    block = MoEBlock(method)
    block.cold_start()
    return block, Audit(block, CPU, PROFILES["nvfp4"])


def audited_reload(block, audit, seed=1):
    audit.before_load()
    block.reload(seed)
    return {attribute: problem for _, attribute, problem in audit.after_load()}


def spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@each_method
def test_two_loads_give_two_conversions_two_post_loads_one_kernel_and_one_config(method):
    block = MoEBlock(method)
    experts = block.method.experts_cls
    assert block.method.moe_kernel is None
    with (
        spy(method, CONVERSIONS[method]) as conversions,
        spy(experts, "process_weights_after_loading") as post_loads,
        spy(experts, "__init__") as kernels,
        spy(method, "get_fused_moe_quant_config") as configs,
    ):
        block.cold_start()
        block.reload(1)
    assert [s.call_count for s in (conversions, post_loads, kernels, configs)] == [2, 2, 1, 1]


@each_method
def test_sound_reloads_pass_and_equal_a_cold_start(method, worker):
    block, audit = started(method)
    assert [audited_reload(block, audit, seed) for seed in (1, 2, 3)] == [{}, {}, {}]
    (kernel,) = audit.kernels()
    assert (kernel["method"], kernel["builds"], kernel["conversions"]) == (method.__name__, 1, 4)
    worker.compilation_config.static_forward_context.clear()
    cold = MoEBlock(method)
    cold.cold_start(3)
    torch.testing.assert_close(block.state_dict(), cold.state_dict(), rtol=0, atol=0)


@each_method
def test_a_rebuilt_kernel_fails(method):
    block, audit = started(method)
    block.method.moe_kernel = None
    found = audited_reload(block, audit)
    assert (
        found["quant_method.moe_kernel"] == found["quant_method.moe_quant_config"] == "was rebuilt"
    )
    assert audit.kernels()[0]["builds"] == 2


@each_method
def test_a_skipped_conversion_fails(method):
    block, audit = started(method)
    audit.before_load()
    private.start_reload(block)  # no tensor of the layer arrives, which vLLM lets pass
    private.finish_reload(block, None, CPU)
    layer, attribute = "experts.routed_experts", f"quant_method.{CONVERSIONS[method]}"
    assert (layer, attribute, "did not run") in audit.after_load()


def test_a_reload_that_skips_only_the_rounding_fails():
    class Unrounded(Nvfp4MoEMethod):
        def process_weights_after_loading(self, layer):
            Bf16MoEMethod.process_weights_after_loading(self, layer)

    assert audited_reload(*started(Unrounded)) == {"quant_method.round_weights": "did not run"}


def test_scales_that_are_refreshed_too_late_fail():
    """Upstream's first fix: it kept the kernel, which then derived its scales from the old ones."""
    block, audit = started(Nvfp4OnlineMoEMethod)
    with patch.object(block.method.moe_quant_config.g1_alphas, "copy_"):
        found = audited_reload(block, audit)
    assert found == {"g1_scale_c": "was derived from stale scales"}


def test_scales_that_are_never_refreshed_fail():
    block, audit = started(Nvfp4OnlineMoEMethod)
    described = block.method.moe_quant_config._w2
    described.alpha_or_gscale = described.alpha_or_gscale.clone()
    with patch.object(described.alpha_or_gscale, "copy_"):
        found = audited_reload(block, audit)
    assert list(found) == ["quant_method.moe_quant_config.g2_alphas"]


def test_upstreams_bf16_method_still_skips_post_load_processing():
    """When this fails, upstream is mended, and Bf16MoEMethod can go."""
    with patch.dict(op_registry_oot, clear=True):  # where a worker puts ours in its place
        found = audited_reload(*started(UnquantizedFusedMoEMethod))
    attribute = "quant_method.moe_kernel.fused_experts.process_weights_after_loading"
    assert found == {attribute: "did not run"}
