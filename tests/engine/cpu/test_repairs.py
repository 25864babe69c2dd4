import inspect
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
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
    count_logits_quickly,
    leave_linear_layers_unpacked,
    rotate_heads_as_rows,
    spare_generators_in_prefill,
)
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


@pytest.fixture
def stock_dispatch(monkeypatch):
    stock = inspect.unwrap(utils.dispatch_cpu_unquantized_gemm)
    monkeypatch.setattr(utils, "dispatch_cpu_unquantized_gemm", stock)


@pytest.mark.parametrize(("unpacked", "expected"), [(False, 32), (True, 64)])
def test_a_tied_head_stays_stale_unless_it_is_left_unpacked(
    worker, packing_kernel, stock_dispatch, unpacked, expected, monkeypatch
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise")
    if unpacked:
        leave_linear_layers_unpacked()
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
    assert logit() == expected


@pytest.mark.parametrize("repaired", [False, True])
def test_a_packed_convolution_refreshes_what_mamba_reads(stock_dispatch, monkeypatch, repaired):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(utils.ops, "causal_conv1d_weight_pack", torch.neg, raising=False)
    if repaired:
        leave_linear_layers_unpacked()
    layer = torch.nn.Conv1d(8, 8, 4, groups=8).bfloat16().requires_grad_(False)
    read_by_mamba = layer.weight.view(8, 4)
    utils.dispatch_cpu_unquantized_gemm(layer, True)
    layer.weight.data = torch.ones(8, 1, 4).bfloat16()
    utils.dispatch_cpu_unquantized_gemm(layer, True)
    assert (bool((read_by_mamba == 1).all()), layer.weight.max()) == (repaired, -1)


@pytest.mark.parametrize("emulated", [False, True])
def test_a_linear_layer_computes_from_its_parameter(
    packing_kernel, stock_dispatch, monkeypatch, emulated
):
    monkeypatch.setattr(matmul, "is_emulated", lambda _: emulated)
    leave_linear_layers_unpacked()
    utils.dispatch_cpu_unquantized_gemm(layer := torch.nn.Linear(64, 96).bfloat16(), True)
    layer.weight.data.neg_()
    x = torch.randn(3, 64).bfloat16()
    torch.testing.assert_close(layer.cpu_linear(x, layer.weight, layer.bias), layer(x))
    assert (layer.cpu_linear is matmul.linear) == emulated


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
    ledger = Ledger()
    with ledger, Recycler():
        ((_, tensor),) = ledger.receive([("w", torch.ones(1, dtype=torch.uint8))])
        first, second = (large().copy_(tensor).data_ptr() for _ in range(2))
    assert first == second
    assert ledger.faults() == []


def test_upstream_still_rewinds_generators_by_their_offset():
    """When this fails, upstream is mended, and the spare generators can go."""
    runner = pytest.importorskip("vllm.v1.worker.cpu_model_runner").CPUModelRunner  # 0.36 has none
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


@pytest.mark.parametrize(("repaired", "tokens"), [(False, 8), (True, 8), (True, 1)])
def test_a_latent_query_is_rotated_wrongly_unless_repaired(worker, monkeypatch, repaired, tokens):
    monkeypatch.setattr(RotaryEmbedding, "forward_cpu", inspect.unwrap(RotaryEmbedding.forward_cpu))
    if repaired:
        rotate_heads_as_rows()
    rope = RotaryEmbedding(64, 64, 32, 10_000, False, torch.float32)
    positions = torch.arange(32).flip(0)[:tokens]  # it and the key have room for a miscount
    query, key = torch.randn(tokens, 4, 192)[..., 128:], torch.randn(32, 1, 576)[:tokens, :, 512:]
    expected = torch.cat(rope.forward_native(positions, query, key), dim=1)
    rotated = torch.cat(rope.forward_cpu(positions, query, key), dim=1)
    assert torch.allclose(rotated, expected, atol=1e-5) == repaired


def test_the_quick_counts_are_vllms(monkeypatch):
    runner = pytest.importorskip("vllm.v1.worker.gpu_model_runner")
    sampler = pytest.importorskip("vllm.v1.sample.sampler")
    stock = inspect.unwrap(runner.count_nans_per_row)
    monkeypatch.setattr(runner, "count_nans_per_row", stock)
    monkeypatch.setattr(sampler, "batched_count_greater_than", None)
    count_logits_quickly(SimpleNamespace(device=CPU, discard_request_mask=None))
    for place in None, 0, 777, -1:
        logits = torch.randn(3, 5001, generator=torch.Generator().manual_seed(0)).bfloat16()
        logits[0, :2] = torch.tensor([torch.inf, -torch.inf])
        if place is not None:
            logits[2, place] = torch.nan
        assert runner.count_nans_per_row(logits).tolist() == [0, 0, place is not None]
        expected = (logits >= logits[:, 9:10]).sum(-1)
        assert sampler.batched_count_greater_than(logits, logits[:, 9:10]).equal(expected)
    assert runner.count_nans_per_row(logits[:0]).tolist() == []


ACTIVATIONS = """
import resource, sys
import fleet.engine.cpu.repairs as repairs

if sys.argv[1] == "True":
    repairs.reuse_activation_memory()
for _ in range(3):
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    assert [b"1" * (16 << 20) for _ in range(8)]
print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
"""


def test_a_layer_reuses_the_memory_of_the_last_ones_activations():
    def page_faults(repaired):
        command = [sys.executable, "-c", ACTIVATIONS, str(repaired)]
        return int(subprocess.check_output(command, timeout=200).split()[-1])

    assert page_faults(True) < page_faults(False) / 10
