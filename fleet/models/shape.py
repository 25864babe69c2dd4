"""What can be known of a model from its config.json, without torch and without its weights."""

from dataclasses import dataclass
from typing import Any

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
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

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        config = {**config, **config.get("text_config", {})}

        def read(*names: str, default: int | None = None) -> int:
            value = next((config[n] for n in names if isinstance(config.get(n), int)), default)
            if value is None:
                raise ValueError(f"config.json has no {names[0]}")
            return int(value)

        layers, hidden = read("num_hidden_layers", "n_layer"), read("hidden_size", "n_embd")
        heads = read("num_attention_heads", "n_head")
        mlp_width = read("intermediate_size", "n_inner", default=4 * hidden)
        experts = read(*EXPERT_COUNTS, default=0)
        cached = (config.get("linear_attn_config") or {}).get("full_attn_layers", range(layers))
        kv_rank = read("kv_lora_rank", default=0)
        quantization = config.get("quantization_config") or {}
        return cls(
            model_type=config.get("model_type", ""),
            layers=layers,
            dense_layers=read("first_k_dense_replace", default=0) if experts else layers,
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
            full_attention=set(config.get("layer_types") or ()) <= {"full_attention"}
            and not (config.get("sliding_window") and config.get("use_sliding_window", True)),
            takes_images="vision_config" in config,
        )

    @property
    def expert_parameters(self) -> int:
        """Of the routed experts."""
        expert = 3 * (self.latent or self.hidden) * self.expert_width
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
            + self.dense_layers * 3 * self.mlp_width
            + (self.layers - self.dense_layers) * beside_experts
        )

    @property
    def parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2) + self.decoder_parameters
