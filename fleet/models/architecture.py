"""Which of transformers' classes holds all of a checkpoint's model."""

from typing import Any

from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)


def model_class(config: Any) -> Any:
    """The auto class for a config of transformers'.

    For many vision models, `AutoModelForCausalLM` gives only the language model, or fails.
    """
    remote = getattr(config, "auto_map", None) or {}
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or (
        AutoModelForImageTextToText.__name__ in remote
    ):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM
