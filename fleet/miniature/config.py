"""The miniature's config class: Llama's keys, and K3's for the MoE block."""

from transformers import AutoConfig, LlamaConfig

from fleet.miniature import MODEL_TYPE


class MiniatureConfig(LlamaConfig):
    model_type = MODEL_TYPE


def register() -> None:
    AutoConfig.register(MODEL_TYPE, MiniatureConfig, exist_ok=True)
