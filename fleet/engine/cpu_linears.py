"""Two mends for the linear layers of vLLM 0.32 on a CPU."""

from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from fleet.models import matmul


def mend_after_load(model: torch.nn.Module, device: torch.device) -> None:
    if device.type == "cpu":
        refresh_tied_heads(model)
        speed_up_fallbacks(model, device)


def refresh_tied_heads(model: torch.nn.Module) -> None:
    """A reload processes only the layers that receive a tensor, and a tied head receives none.

    The CPU's kernel holds a packed copy of it, so the logits stay finite and go quietly wrong.
    """
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    for head in tables:
        sharing = [table for table in tables if table.weight is head.weight]
        if isinstance(head, ParallelLMHead) and len(sharing) > 1:
            head.quant_method.process_weights_after_loading(head)


def speed_up_fallbacks(model: torch.nn.Module, device: torch.device) -> None:
    """Where oneDNN has no BF16, vLLM leaves a layer its weights and falls back on torch."""
    if matmul.is_emulated(device):
        layer: Any
        for layer in model.modules():
            if hasattr(layer, "cpu_linear") and layer.weight.numel():
                layer.cpu_linear = matmul.linear
