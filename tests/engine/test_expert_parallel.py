"""On a CPU, a rank must compute only its own experts."""

import pytest
import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from fleet.engine.private import Bf16MoEMethod
from tests.support.layers import HIDDEN, MoEBlock


@pytest.mark.parametrize("method", [Bf16MoEMethod, UnquantizedFusedMoEMethod])
def test_only_our_method_follows_the_expert_map(worker, method):
    """When upstream's does too, ours must stop."""
    block = MoEBlock(Bf16MoEMethod)
    block.cold_start()
    x = torch.randn(2, HIDDEN).bfloat16()

    def output(weights, ids):
        routing = torch.tensor(weights), torch.tensor(ids, dtype=torch.int32)
        return method.apply(block.method, block.layer, x.clone(), *routing, None, None)

    expected = output([[0.75, 0.25], [0.5, 0.0]], [[3, 2], [2, 0]])
    block.layer._expert_map = torch.tensor([3, 2, -1, -1], dtype=torch.int32)
    mapped = output([[0.75, 0.25], [0.5, 0.5]], [[0, 1], [1, 3]])
    assert mapped.equal(expected) == (method is Bf16MoEMethod)
