import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from fleet.engine import private
from fleet.engine.audit.ledger import Ledger
from fleet.engine.cpu.repairs import (
    LARGE_BYTES,
    Recycler,
    refresh_tied_heads,
    spare_generators_in_prefill,
    speed_up_fallbacks,
)
from fleet.models import matmul
from fleet.sync.digests import digest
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


def large():
    return torch.empty_strided((2, LARGE_BYTES // 4), (1, 2), dtype=torch.bfloat16)


def test_memory_is_reused_only_once_nothing_refers_to_it():
    with Recycler():
        view = large().fill_(1)[1]
        second = large().fill_(2)
        assert (second.stride(), view[0]) == ((1, 2), 1)
        del view
        assert torch.empty_like(second)[0, 0] == 1  # fresh memory would hold zeros


def test_one_tensor_loaded_into_two_layers_is_not_taken_for_a_repeat():
    ledger = Ledger({"w": digest(b"\1")})
    with ledger, Recycler():
        ((_, tensor),) = ledger.receive([("w", torch.ones(1, dtype=torch.uint8))])
        first, second = (large().copy_(tensor).data_ptr() for _ in range(2))
    assert first == second
    assert ledger.faults(optional=lambda _: False) == []


def test_upstream_still_rewinds_generators_by_their_offset():
    """When this fails, upstream is mended, and the spare generators can go."""
    runner = pytest.importorskip("vllm.v1.worker.cpu_model_runner").CPUModelRunner  # 0.35 has none
    assert "set_offset" in inspect.getsource(runner._bookkeeping_sync)


def test_a_sample_that_is_thrown_away_takes_nothing_from_the_seed():
    generators = {row: torch.Generator().manual_seed(7) for row in (0, 1)}
    runner = SimpleNamespace(device=torch.device("cpu"))
    runner.input_batch = SimpleNamespace(generators=generators)
    runner.discard_request_mask = mask = SimpleNamespace(np=np.array([False, True]))
    runner.sample_tokens = lambda: [torch.rand(1, generator=g) for g in generators.values()]
    spare_generators_in_prefill(runner)

    of_a_whole_prompt, _ = runner.sample_tokens()
    mask.np[:] = False
    _, of_a_last_chunk = runner.sample_tokens()
    assert of_a_last_chunk == of_a_whole_prompt
