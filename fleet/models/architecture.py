"""Which of transformers' classes holds all of a checkpoint's model."""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
)


def model_class(config: Any) -> Any:
    """The auto class for a config of transformers'.

    For many vision models, `AutoModelForCausalLM` gives only the language model, or fails.
    """
    kind, remote = type(config), getattr(config, "auto_map", None) or {}
    if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or (
        AutoModelForImageTextToText.__name__ in remote
    ):
        return AutoModelForImageTextToText
    if kind in MODEL_FOR_MULTIMODAL_LM_MAPPING and kind not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForMultimodalLM  # such as one with an audio tower
    return AutoModelForCausalLM
