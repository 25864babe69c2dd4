"""Find the model that a config names."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub

from fleet import miniature
from fleet.errors import ConfigError, describe
from fleet.models.shape import PACKED_MXFP4, Shape

# From Moonshot's README and vLLM's source, so that K3 can be planned before it is downloaded.
PUBLISHED: dict[str, dict[str, Any]] = {
    "moonshotai/Kimi-K3": {
        "num_hidden_layers": 93,
        "first_k_dense_replace": 1,
        "hidden_size": 7168,
        "intermediate_size": 33792,
        "num_attention_heads": 96,
        "head_dim": 128,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "linear_attn_config": {"full_attn_layers": [*range(3, 92, 4), 92]},
        "num_experts": 896,
        "num_shared_experts": 2,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "vocab_size": 163_840,
        "tie_word_embeddings": False,
        "max_position_embeddings": 1 << 20,
        "quantization_config": {"format": PACKED_MXFP4},
    }
}


@dataclass(frozen=True)
class Model:
    name: str
    """A hub name, an absolute path, or the miniature's name."""
    revision: str | None
    """The hub commit, pinned so that every node starts from the same weights. None off the hub."""
    shape: Shape

    @classmethod
    def find(cls, name: str, *, revision: str | None = None, for_planning: bool = False) -> "Model":
        """A model found for planning may be one that cannot be fetched."""
        folder, commit = Path(os.path.expanduser(name)), None
        try:
            if folder.is_dir():
                name, file = str(folder.resolve()), folder / "config.json"
                if not any(folder.glob("*.safetensors")):
                    raise ValueError("the folder holds no .safetensors file")
            elif name == miniature.NAME:
                file = miniature.CONFIG_FILE
            elif for_planning and name in PUBLISHED:
                return cls(name, None, Shape.of(PUBLISHED[name]))
            else:
                file = _download_config(name, revision)
                commit = file.parent.name
            return cls(name, commit, Shape.of(json.loads(file.read_bytes())))
        except (OSError, ValueError) as error:
            raise ConfigError(f"model: cannot use '{name}': {error}") from None


def _download_config(name: str, revision: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision))
    except Exception as error:  # the hub's client raises many unrelated types
        raise ValueError(
            f"no such folder, and the hub did not serve it ({describe(error)})"
        ) from error


SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py"]


def fetch(model: Model, *, weights: bool = True) -> Path:
    """A folder that transformers can load, downloaded or made if need be."""
    if model.shape.model_type == miniature.MODEL_TYPE:
        from fleet.miniature import checkpoint  # imports torch, and registers the twin

        if model.name == miniature.NAME:
            return checkpoint.cached()
    if model.revision is None:
        return Path(model.name)
    patterns = SMALL_FILES + ["*.safetensors"] * weights
    with huggingface_hub.utils.disable_progress_bars():  # drawn even when all is cached
        folder = huggingface_hub.snapshot_download(
            model.name, revision=model.revision, allow_patterns=patterns, ignore_patterns="*/*"
        )
    return Path(folder)
