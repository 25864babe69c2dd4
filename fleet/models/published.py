"""The sizes of the models that the shipped GPU configs name, to plan for them without the hub."""

import os
from pathlib import Path
from typing import Any

from fleet.models.model import Model, fetch
from fleet.models.shape import Shape

_QWEN3 = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "model_type": "llama",
        "num_hidden_layers": 30,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49_152,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "Qwen/Qwen3-1.7B": {
        **_QWEN3,
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "Qwen/Qwen3-30B-A3B": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "moe_intermediate_size": 768,
        "tie_word_embeddings": False,
    },
}


def find(name: str) -> Model | None:
    """For planning only. The hub is not asked unless the tokenizer is needed."""
    if name not in CONFIGS or os.path.isdir(name):
        return None
    return Model(name, None, Shape.of(CONFIGS[name]), loader=_small_files)


def _small_files(name: str) -> Path:
    return fetch(Model.find(name), weights=False)
