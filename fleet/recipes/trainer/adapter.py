"""The LoRA adapter that the trainer trains, on the linear layers that vLLM can adapt."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from fleet import ConfigError
from fleet.models.architecture import model_class
from fleet.recipes.trainer.logprobs import decoder_layers

if TYPE_CHECKING:
    from fleet.config.schema import Lora

LEFT_ALONE = {
    *("experts", "gate", "router", "shared_expert_gate"),  # routed experts, and what weighs them
    *("kv_b_proj", "indexer"),  # the attention kernels of vLLM read their weights directly
    # A state-space layer's fused kernels in transformers would leave its adapters out.
    *("mamba", "mixer.in_proj", "mixer.x_proj", "mixer.dt_proj", "mixer.out_proj"),
}
REORDERED = {"llama4_text": {"q_proj", "k_proj"}}
"""vLLM reorders the rows of these, and would not reorder an adapter's."""


def with_adapter(model: Any, lora: "Lora", layers: int | None, seed: int) -> Any:
    """A PEFT model that computes what `model` does. Every worker's starts with the same values."""
    targets = _targets(model, layers)
    config = LoraConfig(
        # With a task, PEFT would later load a vision model without its tower, under other names.
        task_type="CAUSAL_LM" if model_class(model.config) is AutoModelForCausalLM else None,
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=targets,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        # In BF16, as the replicas serve it. The optimizer has its own copy in FP32.
        adapted = get_peft_model(model, config, autocast_adapter_dtype=False)
    config.target_modules = targets  # PEFT shortens them to names that it would take for experts'
    return adapted.eval()


def name_base(adapted: Any, name: str, revision: str | None) -> None:
    """For a saved adapter, which would otherwise name a folder of this node's cache."""
    config = adapted.active_peft_config
    config.base_model_name_or_path, config.revision = name, revision
    base = adapted.get_base_model()
    base.name_or_path = base.config.name_or_path = name  # for the model card


def check_adaptable(folder: Path, layers: int | None) -> None:
    """On a model without weights, so that it needs no more than config.json."""
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        _targets(model_class(config).from_config(config), layers)


def _targets(model: Any, layers: int | None) -> list[str]:
    paths = {module: path for path, module in model.named_modules()}
    skipped = LEFT_ALONE | REORDERED.get(model.config.get_text_config().model_type, set())
    if targets := [
        paths[module]
        for layer in decoder_layers(model)[-(layers or 0) :]
        for name, module in layer.named_modules()
        if isinstance(module, torch.nn.Linear) and not any(f".{p}." in f".{name}." for p in skipped)
    ]:
        return targets
    raise ConfigError("lora: the layers to train have no linear layer that vLLM can adapt")
