import torch
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from fleet.engine import compat
from fleet.engine.tied_head import refresh_tied_heads
from tests.support.layers import CPU


def test_upstream_still_leaves_a_tied_head_stale_and_we_refresh_it(worker):
    """When the first assertion fails, upstream is mended, and tied_head.py can go."""
    table = VocabParallelEmbedding(64, 32, params_dtype=torch.bfloat16)
    head = ParallelLMHead(64, 32, params_dtype=torch.bfloat16).tie_weights(table)
    model = torch.nn.ModuleList([table, head])
    record_metadata_for_reloading(model)
    table.weight.fill_(1)
    head.quant_method.process_weights_after_loading(head)

    packed = "linear" not in head.cpu_linear.__code__.co_names  # not without BF16 instructions

    def logit():
        return head.quant_method.apply(head, torch.ones(1, 32, dtype=torch.bfloat16))[0, 0]

    compat.start_reload(model)
    table.weight.weight_loader(table.weight, torch.full((64, 32), 2.0))
    compat.finish_reload(model, None, CPU)
    assert logit() == (32 if packed else 64)
    refresh_tied_heads(model)
    assert logit() == 64
