import pytest
import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from fleet.engine import private
from fleet.engine.cpu.repairs import refresh_tied_heads, speed_up_fallbacks
from fleet.models import matmul
from tests.support.layers import CPU


@pytest.fixture
def packing_kernel(monkeypatch):
    """vLLM takes its oneDNN path, with a stand-in for the kernel, which not every CPU can run."""
    monkeypatch.setattr(utils, "check_cpu_sgl_kernel", lambda *_: False)
    monkeypatch.setattr(utils.current_platform, "is_zen_cpu", lambda: False)
    monkeypatch.setattr(utils.ops, "_supports_onednn", True)
    monkeypatch.setattr(utils.ops, "create_onednn_mm", lambda weight, _: weight.clone())
    monkeypatch.setattr(utils.ops, "onednn_mm", lambda packed, x, bias: x @ packed)


def test_upstream_still_leaves_a_tied_head_stale_and_we_refresh_it(worker, packing_kernel):
    """When the first assertion fails, upstream is mended, and its refresh can go."""
    table = VocabParallelEmbedding(64, 32, params_dtype=torch.bfloat16)
    head = ParallelLMHead(64, 32, params_dtype=torch.bfloat16).tie_weights(table)
    model = torch.nn.ModuleList([table, head])
    record_metadata_for_reloading(model)
    table.weight.fill_(1)
    head.quant_method.process_weights_after_loading(head)

    def logit():
        return head.quant_method.apply(head, torch.ones(1, 32, dtype=torch.bfloat16))[0, 0]

    private.start_reload(model)
    table.weight.weight_loader(table.weight, torch.full((64, 32), 2.0))
    private.finish_reload(model, None, CPU)
    assert logit() == 32
    refresh_tied_heads(model)
    assert logit() == 64


def test_only_a_layer_that_kept_its_weights_is_sped_up(monkeypatch):
    monkeypatch.setattr(matmul, "is_emulated", lambda _: True)
    kept, packed = model = torch.nn.ModuleList(torch.nn.Linear(1024, 1500) for _ in range(2))
    kept.cpu_linear = packed.cpu_linear = None
    packed.weight.data = torch.empty(0)
    speed_up_fallbacks(model.bfloat16(), CPU)
    assert packed.cpu_linear is None
    x = torch.randn(3, 1024).bfloat16()
    torch.testing.assert_close(kept.cpu_linear(x, kept.weight, kept.bias), kept(x))
