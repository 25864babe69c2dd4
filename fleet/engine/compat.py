"""Where vLLM 0.32 and 0.35 differ."""

import torch
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import reload

_HAS_RELOAD_MODES = hasattr(reload, "start_reload")  # 0.35


def start_reload(model: torch.nn.Module) -> None:
    if _HAS_RELOAD_MODES:
        reload.start_reload(model)
    else:
        reload.initialize_layerwise_reload(model)


def finish_reload(model: torch.nn.Module, config: ModelConfig, device: torch.device) -> None:
    if _HAS_RELOAD_MODES:
        reload.finish_reload(model, config, device)
    else:
        reload.finalize_layerwise_reload(model, config)
