"""Tiny random models of many families, saved as real checkpoints without the hub."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers.models import BPE
from transformers import AutoConfig, PreTrainedTokenizerFast

from fleet.models.architecture import model_class
from fleet.profiles.kimi_k3.miniature import byte_tokenizer

VOCABULARY = 320
FIRST_MARKER = 300
"""A vision model's special tokens have the ids from this one on."""
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
TEXT: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 2, "head_dim": 32, "intermediate_size_mlp": 128},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64},
    "glm4_moe": {
        "head_dim": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    },
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "head_dim": 32,
    },
}
"""What each family's config needs besides `SIZES`."""

PIXELS, PATCH = 32, 8
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "patch_size": PATCH,
    "initializer_range": 0.08,
}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": PIXELS}
_QWEN_TOWER = _TOWER | {
    "depth": 2,
    "num_heads": 2,
    "out_hidden_size": SIZES["hidden_size"],
    "num_position_embeddings": 16,
}
_QWEN_MARKERS = {
    "image_token_id": FIRST_MARKER,
    "video_token_id": FIRST_MARKER + 1,
    "vision_start_token_id": FIRST_MARKER + 2,
    "vision_end_token_id": FIRST_MARKER + 3,
}
_MROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_interleaved": True}
VISION: dict[str, dict[str, Any]] = {
    "idefics3": {
        "text_config": {"model_type": "llama"},
        "vision_config": _SIGLIP,
        "image_token_id": FIRST_MARKER,
        "pad_token_id": 0,
    },
    "gemma3": {
        "text_config": {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "sliding_window": 64,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "vision_config": _SIGLIP | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": FIRST_MARKER,
        "boi_token_index": FIRST_MARKER + 1,
        "eoi_token_index": FIRST_MARKER + 2,
    },
    "qwen3_vl": {
        "text_config": {"head_dim": 32, "rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        **_QWEN_MARKERS,
    },
}
"""`SIZES` go in the `text_config`. An image of `PIXELS` by `PIXELS` becomes 4 image tokens."""


def tiny_model(kind: str = "llama", seed: int = 0, **sizes: Any) -> Any:
    """`sizes` are those of the language model."""
    torch.manual_seed(seed)
    if kind in VISION:
        text = SIZES | VISION[kind]["text_config"] | sizes
        keys = VISION[kind] | {"text_config": text, "initializer_range": text["initializer_range"]}
    else:
        keys = SIZES | TEXT[kind] | sizes
    config = AutoConfig.for_model(kind, **copy.deepcopy(keys))
    model = model_class(config).from_config(config, dtype=torch.bfloat16).eval()
    if kind == "gemma3":  # it starts as zeros, which would hide the image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, 0, 0.2)
    return model


def save(model: Any, folder: Path) -> Path:
    model.save_pretrained(folder)
    kind = model.config.model_type
    (_PROCESSORS[kind]() if kind in VISION else byte_tokenizer(VOCABULARY)).save_pretrained(folder)
    return folder


def _idefics3_processor() -> Any:
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    markers = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    edge = {"longest_edge": PIXELS}
    return transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(size=edge, max_image_size=edge),
        _tokenizer(markers, "<image>"),
        image_seq_len=4,
        chat_template=_template("<image>"),
    )


def _gemma3_processor() -> Any:
    markers = {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    }
    newlines = ["\n" * count for count in (1, 2, 3, 4)]  # vLLM looks these up
    return transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": PIXELS, "width": PIXELS}),
        _tokenizer([*markers.values()], "<start_of_image>", newlines, extra_special_tokens=markers),
        image_seq_length=4,
        chat_template=_template("<start_of_image>"),
    )


def _qwen_processor() -> Any:
    """A larger image takes more tokens, up to 16."""
    markers = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    size = {"shortest_edge": PIXELS**2, "longest_edge": 4 * PIXELS**2}
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(size=size, patch_size=PATCH),
        _tokenizer(markers, image),
        transformers.Qwen3VLVideoProcessor(size=size, patch_size=PATCH),
        chat_template=_template(image),
    )


_PROCESSORS = {
    "idefics3": _idefics3_processor,
    "gemma3": _gemma3_processor,
    "qwen3_vl": _qwen_processor,
}


def _tokenizer(markers: list[str], image: str, words: Sequence[str] = (), **options: Any) -> Any:
    """The text models' tokenizer, with other tokens in the place of some unused ones."""
    plain = byte_tokenizer(VOCABULARY)
    tokens = plain.convert_ids_to_tokens(range(VOCABULARY))
    tokens[FIRST_MARKER : FIRST_MARKER + len(markers) + len(words)] = [*markers, *words]
    core = plain.backend_tokenizer
    core.model = BPE({token: index for index, token in enumerate(tokens)}, [])
    core.add_special_tokens(markers)
    core.add_tokens([*words])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=plain.eos_token,
        pad_token=plain.eos_token,
        chat_template=_template(image),
        **options,
    )


def _template(image: str) -> str:
    return (
        "{% for m in messages %}<{{ m.role }}>"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
