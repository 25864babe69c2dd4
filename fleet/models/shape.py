"""What can be known of a model from its config.json, without torch and without its weights."""

import re
from dataclasses import dataclass
from typing import Any

from fleet.models.sources import config_defaults

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
EXPERT_PERIODS = ("decoder_sparse_step", "expert_layer_period", "interleave_moe_layer_step")
ATTENTION_PATTERNS = ("attn_layer_period", "full_attention_interval", "full_attn_idxs")
"""Hybrids that list no `layer_types` say with one of these which of their layers attend."""
PACKED_MXFP4 = "mxfp4-pack-quantized"
PACKED, SCALE = "_packed", "_scale"
"""A checkpoint of that format stores a weight as two tensors, whose names end in these."""


@dataclass(frozen=True)
class Shape:
    model_type: str
    layers: int
    dense_layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    latent_kv: int
    """Cached values per token under latent attention, over all layers. Otherwise 0."""
    mlp_width: int
    experts: int
    shared_experts: int
    expert_width: int
    latent: int
    """The width that a latent MoE projects down to for its experts. Otherwise 0."""
    vocabulary: int
    tied: bool
    max_positions: int
    quantization: str | None
    fp32: bool
    full_attention: bool
    """Whether every layer caches every token. If not, the estimates of KV are too high."""
    takes_images: bool = False
    tower_parameters: int = 0
    """An estimate, for a vision tower."""
    mlp_matrices: int = 3
    """2 for an MLP without a gate."""
    architecture: str = ""
    """The class that config.json names."""
    has_own_code: bool = False
    quant_method: str = ""
    weight_bits: int = 16
    """Of the layers that the checkpoint has quantized."""
    number_format: str = ""
    """Of those layers too, such as nvfp4, block fp8 or w8a16. Empty if config.json does not say."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        if config.get("is_encoder_decoder"):
            raise ValueError("it is an encoder-decoder model, and the fleet serves only decoders")
        whole, text = config, config.get("text_config") or {}
        config = _left_out_of(text) | whole | text

        def read(*names: str, default: int | None = None) -> int:
            value = next((config[n] for n in names if isinstance(config.get(n), int)), default)
            if value is None:
                raise ValueError(f"config.json has no {names[0]}")
            return int(value)

        kinds = _layer_kinds(config)
        layers = read("num_hidden_layers", "n_layer", default=len(kinds) or None)
        hidden = read("hidden_size", "n_embd")
        if "state_size" in config and "num_attention_heads" not in config:
            raise ValueError("it has no attention layers, and the fleet cannot plan its memory")
        heads = read("num_attention_heads", "n_head")
        mlp_width = read("intermediate_size", "n_inner", default=4 * hidden)
        experts = read(*EXPERT_COUNTS, default=0)
        cached = (config.get("linear_attn_config") or {}).get("full_attn_layers", range(layers))
        kv_rank = read("kv_lora_rank", default=0)
        quantization = config.get("quantization_config") or {}
        period = read(*EXPERT_PERIODS, default=1) or 1
        sparse = kinds.count("moe") or (layers - read("first_k_dense_replace", default=0)) // period
        return cls(
            model_type=whole.get("model_type", ""),
            layers=layers,
            dense_layers=layers - sparse if experts else layers,
            hidden=hidden,
            heads=heads,
            kv_heads=read("num_key_value_heads", default=heads),
            head_dim=read("head_dim", "v_head_dim", default=hidden // heads),
            latent_kv=kv_rank and len(cached) * (kv_rank + read("qk_rope_head_dim", default=0)),
            mlp_width=mlp_width,
            experts=experts,
            shared_experts=read("num_shared_experts", "n_shared_experts", default=0),
            expert_width=read("moe_intermediate_size", default=mlp_width),
            latent=read("routed_expert_hidden_size", default=0),
            vocabulary=read("vocab_size"),
            tied=config.get("tie_word_embeddings", True),
            max_positions=read("max_position_embeddings", "n_positions", default=2048),
            quantization=quantization.get("format") or quantization.get("quant_method"),
            fp32="float32" in (config.get("dtype"), config.get("torch_dtype")),
            full_attention=set(kinds) <= {"full_attention"}
            and not any(config.get(key) for key in ATTENTION_PATTERNS)
            and not (config.get("sliding_window") and config.get("use_sliding_window", True)),
            takes_images=bool(whole.get("vision_config")),
            tower_parameters=_tower_parameters(whole.get("vision_config") or {}),
            mlp_matrices=2 if config.get("mlp_hidden_act") == "relu2" else 3,
            architecture=next(iter(whole.get("architectures") or ()), ""),
            has_own_code=any(name.startswith("AutoModel") for name in whole.get("auto_map") or ()),
            quant_method=str(quantization.get("quant_method") or "").lower(),
            weight_bits=_weight_bits(quantization),
            number_format=_number_format(quantization),
        )

    @property
    def expert_parameters(self) -> int:
        """Of the routed experts."""
        expert = self.mlp_matrices * (self.latent or self.hidden) * self.expert_width
        return (self.layers - self.dense_layers) * self.experts * expert

    @property
    def decoder_parameters(self) -> int:
        """An estimate, for a decoder with grouped-query attention and gated MLPs."""
        attention = 2 * self.head_dim * (self.heads + self.kv_heads)
        beside_experts = (
            self.experts + 2 * self.latent + 3 * self.shared_experts * self.expert_width
        )
        return self.expert_parameters + self.hidden * (
            self.layers * attention
            + self.dense_layers * self.mlp_matrices * self.mlp_width
            + (self.layers - self.dense_layers) * beside_experts
        )

    @property
    def parameters(self) -> int:
        embeddings = self.vocabulary * self.hidden * (1 if self.tied else 2)
        return embeddings + self.decoder_parameters + self.tower_parameters


def _left_out_of(part: dict[str, Any]) -> dict[str, Any]:
    """Older checkpoints, such as Gemma 3's, keep only what differs from a part's defaults."""
    return config_defaults(str(part["model_type"])) if "model_type" in part else {}


def _layer_kinds(config: dict[str, Any]) -> list[str]:
    if pattern := config.get("hybrid_override_pattern"):  # a letter for each layer
        return [{"E": "moe", "*": "full_attention"}.get(letter, letter) for letter in pattern]
    return list(config.get("layer_types") or config.get("layers_block_type") or ())


def _weight_schemes(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (quantization.get("config_groups") or {}).values()
    return [quantization, *(group.get("weights") or {} for group in groups)]


def _format_name(quantization: dict[str, Any]) -> str:
    stated = quantization | (quantization.get("quantization") or {})  # as ModelOpt nests it
    return " ".join(
        str(stated.get(key)) for key in ("quant_method", "quant_algo", "format")
    ).lower()


def _weight_bits(quantization: dict[str, Any]) -> int:
    """The most, if its layers differ. Formats give it as a number, or else in their name."""
    schemes = _weight_schemes(quantization)
    stated = [one.get(key) for one in schemes for key in ("bits", "w_bit", "num_bits")]
    named = map(int, re.findall(r"fp([48])", _format_name(quantization)))
    return max([bits for bits in stated if isinstance(bits, int)] or named, default=16)


def _number_format(quantization: dict[str, Any]) -> str:
    """Under mixed precision, any group of layers may name a format of its own."""
    if named := re.search(r"(?<![a-z])((nv|mx)?fp[46]|mxfp8)", str(quantization).lower()):
        return named[0]
    if re.search(r"awq|gptq|auto.round|pack-quantized", _format_name(quantization)):
        return f"w{_weight_bits(quantization)}a16"
    sizes = "weight_block_size", "block_structure"
    has_blocks = any(one.get(key) for one in _weight_schemes(quantization) for key in sizes)
    return "block fp8" if has_blocks else ""


def _tower_parameters(tower: dict[str, Any]) -> int:
    """For the layers of a vision transformer. It is 0 for a tower of another kind."""
    tower = _left_out_of(tower) | tower

    def read(*names: str) -> int:
        return next((tower[name] for name in names if isinstance(tower.get(name), int)), 0)

    hidden = read("embed_dim", "hidden_size")
    mlp_width = read("intermediate_size") or 4 * hidden
    return read("num_hidden_layers", "depth") * hidden * (4 * hidden + 2 * mlp_width)
