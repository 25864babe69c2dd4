"""What can be known of a model from its config.json, without torch and without its weights."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub

from fleet.errors import ConfigError, describe


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    experts: int
    expert_width: int
    vocabulary: int
    tied: bool
    max_positions: int
    quantized: bool

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        config = {**config, **config.get("text_config", {})}

        def read(*names: str, default: int | None = None) -> int:
            value = next((config[n] for n in names if isinstance(config.get(n), int)), default)
            if value is None:
                raise ValueError(f"config.json has no {names[0]}")
            return int(value)

        hidden = read("hidden_size", "n_embd")
        heads = read("num_attention_heads", "n_head")
        mlp_width = read("intermediate_size", "n_inner", default=4 * hidden)
        return cls(
            layers=read("num_hidden_layers", "n_layer"),
            hidden=hidden,
            heads=heads,
            kv_heads=read("num_key_value_heads", default=heads),
            head_dim=read("head_dim", default=hidden // heads),
            mlp_width=mlp_width,
            experts=read("num_experts", "num_local_experts", "n_routed_experts", default=0),
            expert_width=read("moe_intermediate_size", default=mlp_width),
            vocabulary=read("vocab_size"),
            tied=config.get("tie_word_embeddings", True),
            max_positions=read("max_position_embeddings", "n_positions", default=2048),
            quantized=bool(config.get("quantization_config")),
        )

    @property
    def expert_parameters(self) -> int:
        return self.layers * self.experts * 3 * self.hidden * self.expert_width

    @property
    def layer_parameters(self) -> int:
        """An estimate, for a decoder with grouped-query attention and gated MLPs."""
        attention = 2 * self.hidden * self.head_dim * (self.heads + self.kv_heads)
        return attention + (
            self.expert_parameters // self.layers or 3 * self.hidden * self.mlp_width
        )

    @property
    def parameters(self) -> int:
        embeddings = self.vocabulary * self.hidden * (1 if self.tied else 2)
        return embeddings + self.layers * self.layer_parameters


@dataclass(frozen=True)
class Model:
    name: str
    """A hub name, or an absolute path."""
    revision: str | None
    """The hub commit, pinned so that every node starts from the same weights. None for a folder."""
    shape: Shape

    @classmethod
    def find(cls, name: str) -> "Model":
        folder = Path(os.path.expanduser(name))
        try:
            if folder.is_dir():
                name, revision, file = str(folder.resolve()), None, folder / "config.json"
                if not any(folder.glob("*.safetensors")):
                    raise ValueError("the folder holds no .safetensors file")
            else:
                file = _download_config(name)
                revision = file.parent.name
            return cls(name, revision, Shape.of(json.loads(file.read_bytes())))
        except (OSError, ValueError) as error:
            raise ConfigError(f"model: cannot use '{name}': {error}") from None

    def fetch(self, *, weights: bool = True) -> Path:
        """The model's folder on this node, downloaded if need be."""
        if self.revision is None:
            return Path(self.name)
        patterns = ["*.json", "*.txt", "*.model", "*.jinja"] + (
            ["*.safetensors"] if weights else []
        )
        with huggingface_hub.utils.disable_progress_bars():  # drawn even when all is cached
            folder = huggingface_hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=patterns, ignore_patterns="*/*"
            )
        return Path(folder)


def _download_config(name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's client raises many unrelated types
        raise ValueError(
            f"no such folder, and the hub did not serve it ({describe(error)})"
        ) from error
