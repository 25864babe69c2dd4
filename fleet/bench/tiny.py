"""Tiny random models of many families, saved as real checkpoints without the hub."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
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
_GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 64,
    "layer_types": ["sliding_attention", "full_attention"],
}
_DELTA_NET = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 64}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 32}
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
    "gpt2": {},
    "gpt_neox": {},
    "gemma3_text": _GEMMA,
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 32,
        "max_position_embeddings": 131_072,  # as its scaling of RoPE has it
    },
    "deepseek_v3": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "q_lora_rank": 32,  # vLLM's kernels for latent attention take only the real head's sizes
    },
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | _SHARED_EXPERT,
    "granitemoehybrid": _MAMBA
    | {
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "shared_intermediate_size": 128,
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 256, "head_dim": 32},
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mlp"],
        "num_hidden_layers": 3,
        "head_dim": 32,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 32,
    },
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "block_auto_adjust_ff_dim": False,
        "conv_dim": 128,
        "block_dim": 128,
    },
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 4,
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
_QWEN = {
    "vision_config": _QWEN_TOWER,
    "image_token_id": FIRST_MARKER,
    "video_token_id": FIRST_MARKER + 1,
    "vision_start_token_id": FIRST_MARKER + 2,
    "vision_end_token_id": FIRST_MARKER + 3,
}
_MROPE = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_interleaved": True}
_QWEN3_VL = _QWEN | {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}}
_QWEN3_VL_TEXT = {"head_dim": 32, "rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}}
_QWEN3_5_TEXT = _DELTA_NET | {
    "rope_parameters": _MROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}
}
VISION: dict[str, dict[str, Any]] = {
    "idefics3": {
        "text_config": {"model_type": "llama"},
        "vision_config": _SIGLIP,
        "image_token_id": FIRST_MARKER,
        "pad_token_id": 0,
    },
    "gemma3": {
        "text_config": _GEMMA,
        "vision_config": _SIGLIP | {"vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": FIRST_MARKER,
        "boi_token_index": FIRST_MARKER + 1,
        "eoi_token_index": FIRST_MARKER + 2,
    },
    "qwen3_vl": _QWEN3_VL | {"text_config": _QWEN3_VL_TEXT},
    "qwen3_vl_moe": _QWEN3_VL | {"text_config": _QWEN3_VL_TEXT | _QWEN_EXPERTS},
    "qwen3_5": _QWEN | {"text_config": _QWEN3_5_TEXT},
    "qwen3_5_moe": _QWEN | {"text_config": _QWEN3_5_TEXT | _QWEN_EXPERTS | _SHARED_EXPERT},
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


def save_as_released(model: Any, folder: Path) -> Path:
    """With what its makers' checkpoints have, and transformers does not save."""
    file, config = save(model, folder) / "model.safetensors", model.config.get_text_config()
    tensors, layers = load_file(file), config.num_hidden_layers

    def last_layer_as(prefix: str) -> dict[str, torch.Tensor]:
        split = ((name.partition(f"layers.{layers - 1}.")[2], t) for name, t in tensors.items())
        return {prefix + rest: tensor.clone() for rest, tensor in split if rest}

    match model.config.model_type:
        case "qwen3_next" | "qwen3_5" | "qwen3_5_moe":
            tensors |= last_layer_as("mtp.layers.0.")
        case "deepseek_v3" | "glm4_moe":
            tensors |= last_layer_as(f"model.layers.{layers}.")
            tensors[f"model.layers.{layers}.enorm.weight"] = torch.ones(config.hidden_size)
            keys = json.loads((folder / "config.json").read_bytes())
            (folder / "config.json").write_text(json.dumps(keys | {"num_nextn_predict_layers": 1}))
        case "gemma3":
            old = "vision_tower.", "vision_tower.vision_model."
            tensors = {name.replace(*old): tensor for name, tensor in tensors.items()}
        case "gpt2":
            tensors = {name.removeprefix("transformer."): t for name, t in tensors.items()}
            tensors |= {f"h.{n}.attn.bias": torch.ones(1, 1, 8, 8).tril() for n in range(layers)}
        case "qwen3_vl_moe":
            tensors |= {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}
    save_file(tensors, file, {"format": "pt"})
    return folder


def language_model_of(model: Any) -> Any:
    """What a text-only trainer holds of a vision model. None if transformers has no such class."""
    config = model.config.text_config
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    text = transformers.AutoModelForCausalLM.from_config(config, dtype=model.dtype).eval()
    return copy_language_model(model, into=text)


def copy_language_model(model: Any, *, into: Any) -> Any:
    into.get_decoder().load_state_dict(model.get_decoder().state_dict())
    into.get_output_embeddings().load_state_dict(model.get_output_embeddings().state_dict())
    return into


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
    **{kind: _qwen_processor for kind in VISION if kind.startswith("qwen")},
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
        unk_token=plain.eos_token,  # or some classes would add one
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
