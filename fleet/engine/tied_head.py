"""A mend for vLLM 0.32 on CPU, where a reload leaves a tied output head on its first weights.

A reload processes only the layers that receive a tensor, and a tied head receives none. The CPU's
matrix kernel holds a packed copy of it, so the logits stay finite and go quietly wrong.
"""

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)


def refresh_tied_heads(model: torch.nn.Module) -> None:
    tables = [module for module in model.modules() if isinstance(module, VocabParallelEmbedding)]
    for head in tables:
        sharing = [table for table in tables if table.weight is head.weight]
        if isinstance(head, ParallelLMHead) and len(sharing) > 1:
            head.quant_method.process_weights_after_loading(head)
