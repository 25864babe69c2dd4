"""The audit on a small stand-in layer: a graph keeps the kernel that it captured.

On a GPU the graph is a real CUDA graph. The CPU case replays a bound callable instead.
"""

from types import SimpleNamespace

import pytest
import torch
from torch._inductor.compile_fx import compile_fx

from fleet.engine.audit import Audit
from fleet.profiles import PROFILES
from fleet.profiles.nvfp4 import codec
from tests.support import fp4

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Nvfp4MoEMethod:
    """Named for the promise that the audit holds it to. Its kernel owns the global scales."""

    moe_kernel = moe_quant_config = None

    def round_weights(self, layer, weights):
        encoded = codec.quantize(weights)
        unscaled = encoded._replace(global_scales=torch.ones_like(encoded.global_scales))
        codec.dequantize(unscaled, out=layer.w2_weight)
        return encoded.global_scales

    def load(self, layer, weights, rebuild=False):
        scales = self.round_weights(layer, weights)
        if rebuild or self.moe_kernel is None:
            self.moe_quant_config = config = SimpleNamespace(scales=scales)
            self.moe_kernel = SimpleNamespace(
                fused_experts=SimpleNamespace(process_weights_after_loading=lambda layer: None),
                apply=lambda x: layer.w2_weight.float() @ x * config.scales[:, None],
            )
        else:
            self.moe_quant_config.scales.copy_(scales)
        self.moe_kernel.fused_experts.process_weights_after_loading(layer)


def capture(apply, x):
    if not x.is_cuda:
        return lambda: apply(x)
    apply(x)  # cuBLAS cannot start up inside a capture
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = apply(x)

    def replay():
        graph.replay()
        return output

    return replay


@pytest.mark.parametrize("rebuild", [False, True])
def test_a_graph_follows_a_refresh_and_not_a_rebuild(device, rebuild):
    torch.manual_seed(0)
    first, second = (torch.randn(4, 32, 64, device=device).bfloat16() * size for size in (1, 3))
    x = torch.randn(64, device=device)
    layer = torch.nn.Module()
    layer.register_buffer("w2_weight", torch.empty_like(first))
    layer.quant_method = method = Nvfp4MoEMethod()
    method.load(layer, first)
    captured_kernel = method.moe_kernel  # held, so that the graph reads stale memory and not freed
    replay = capture(captured_kernel.apply, x)

    audit = Audit(layer, torch.device(device), PROFILES["nvfp4"])
    audit.before_load()
    method.load(layer, second, rebuild)
    flagged = {attribute for _, attribute, _ in audit.after_load()}

    expected = fp4.rounded(second).float() @ x.cpu()
    error = (replay().cpu() - expected).norm() / expected.norm()
    if rebuild:
        assert 0.3 < error < 1
        assert {"quant_method.moe_kernel", "quant_method.moe_quant_config.scales"} <= flagged
    else:
        assert (error < 0.01, flagged) == (True, set())


@pytest.mark.gpu
@needs_gpu
@torch.no_grad()
def test_a_module_that_was_just_compiled_and_captured_is_audited():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).cuda()
    x = torch.randn(8, 64, device="cuda")

    def compile_and_keep(graph, inputs):  # as vLLM's backend does
        examples = [node.meta.get("example_value") for node in graph.graph.nodes]
        model.backend = SimpleNamespace(graph=graph, examples=examples)
        return compile_fx(graph, inputs)

    replay = capture(torch.compile(model, backend=compile_and_keep, fullgraph=True), x)
    audit = Audit(model, torch.device("cuda"), PROFILES["bf16"])

    audit.before_load()
    model[0].weight.mul_(2)
    assert audit.after_load() == []
    torch.testing.assert_close(replay(), model(x))

    captured = model[0].weight.data
    audit.before_load()
    model[0].weight.data = captured * 2
    assert audit.after_load() == [("0", "weight", "moved to a new address")]
    assert not replay().allclose(model(x))
