"""Makes the miniature known to vLLM."""

from vllm import ModelRegistry
from vllm.model_executor.layers.quantization import register_quantization_config

from fleet.miniature import MODEL_TYPE, config
from fleet.miniature.experts import MiniatureQuantization

ARCHITECTURE = "KimiK3MiniatureForCausalLM"


def register() -> None:
    config.register()
    register_quantization_config(MODEL_TYPE)(MiniatureQuantization)
    ModelRegistry.register_model(ARCHITECTURE, f"fleet.miniature.served:{ARCHITECTURE}")
