"""A LoRA adapter that was saved in PEFT's format, as a model that can be published."""

import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig

from fleet.errors import PublishRejected
from fleet.models.architecture import model_class
from fleet.sync.checkpoint import read_checkpoint
from fleet.sync.export import reading

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."  # which prime-rl leaves out


def read_adapter(folder: Path, checkpoint: Path) -> torch.nn.Module:
    """Only its adapter has values, so it is for `adapter_only`, and cannot be a reference."""
    with reading():
        saved = {name.removeprefix(PREFIX): tensor for name, tensor in read_checkpoint(folder)}
        settings = LoraConfig.from_peft_type(**LoraConfig.from_json_file(folder / CONFIG))
        if other := [name for name in saved if ".lora_" not in name]:
            raise PublishRejected(f"an adapter must hold only LoRA's factors, and not {other[0]}")
        if any(".experts." in name for name in saved):
            raise PublishRejected(
                "replicas serve no adapter on experts. Drop it from target_modules"
            )
        settings.target_modules = {name.partition(".lora_")[0] for name in saved}
        config = AutoConfig.from_pretrained(checkpoint)
        with torch.device("meta"):
            model = get_peft_model(model_class(config).from_config(config), settings)
        # PEFT's own loader would move the factors to the base's device, and so lose their values.
        factors = {PREFIX + re.sub(r"\.lora_\w+", r"\g<0>.default", n): t for n, t in saved.items()}
        loaded = model.load_state_dict(factors, strict=False, assign=True)
    if loaded.unexpected_keys:
        raise PublishRejected(f"the model has no place for {loaded.unexpected_keys[0]}")
    if lacking := [name for name in loaded.missing_keys if ".lora_" in name]:
        raise PublishRejected(f"the adapter lacks {lacking[0]}")
    return model  # type: ignore[no-any-return]
