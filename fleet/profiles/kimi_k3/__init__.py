"""Kimi K3, whose checkpoint holds its routed experts in MXFP4.

K3 has no CPU path, so this package also has a miniature of it to rehearse with.
"""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from fleet.errors import ConfigError
from fleet.models.model import Model
from fleet.models.shape import PACKED_MXFP4, Shape
from fleet.profiles import Audited, Naming, Profile, Promise, selection
from fleet.profiles.kimi_k3 import deferral
from fleet.profiles.selection import BLACKWELL, GENERATIONS, HOPPER, Backend, Kernels, Target

if TYPE_CHECKING:
    import torch

BLOCK = 32
"""So many MXFP4 values share a scale."""

BACKENDS = (  # those that have K3's activation, in the order of vLLM's preference
    Backend("flashinfer_trtllm", (BLACKWELL,)),
    Backend("deep_gemm", (BLACKWELL, 12)),
    Backend("marlin"),
    Backend("humming"),
)
ATTENTION = "TOKENSPEED_MLA"
"""That of vLLM's recipe. Only Blackwell runs it."""

MINIATURE = "kimi-k3-miniature"
MINIATURE_TYPE = "kimi_k3_miniature"
MINIATURE_CONFIG = Path(__file__).with_name("miniature.json")

PUBLISHED = "moonshotai/Kimi-K3"
# From Moonshot's README and vLLM's source, so that K3 can be planned before it is downloaded.
PUBLISHED_CONFIG = {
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


class KimiK3(Profile, name="kimi_k3"):
    kernels = "on SM100, MXFP4 experts on FlashInfer TRTLLM; for the miniature, plain torch"
    checkpoint = "K3's latent MoE, with MXFP4 experts"
    gpus = ("B300", "B200", "H200")
    trainer_gap = 1.0

    # vLLM's recipe for Blackwell. Left unset, moe_backend selects TRTLLM.
    cuda_defaults = {
        "language_model_only": True,
        "load_format": "fastsafetensors",
        "enable_flashinfer_autotune": False,
        "kv_cache_dtype": "fp8",
        "attention_backend": ATTENTION,
        "attention_config": {
            "use_prefill_query_quantization": True,
            "mla_prefill_backend": ATTENTION,
        },
        "enable_prefix_caching": True,
        "prefix_match_unit": 128,
    }
    cuda_environment = {"VLLM_ALLREDUCE_USE_FLASHINFER": "1"}

    promises = {
        "Mxfp4MoEMethod": Promise("_setup_kernel", keeps_kernel=False),
        "MiniatureMoEMethod": Promise("process_weights_after_loading", keeps_kernel=True),
    }

    def find_model(self, name: str, *, for_planning: bool) -> Model | None:
        if os.path.isdir(os.path.expanduser(name)):  # a trainer may have saved the miniature there
            saved = Model.find(name)
            return replace(saved, loader=_load_miniature) if _is_miniature(saved.shape) else None
        if name == MINIATURE:
            shape = Shape.of(json.loads(MINIATURE_CONFIG.read_bytes()))
            return Model(name, None, shape, loader=_load_miniature)
        if name == PUBLISHED and for_planning:
            return Model(name, None, Shape.of(PUBLISHED_CONFIG))
        return None

    def accepts(self, shape: Shape) -> bool:
        return shape.latent > 0 and shape.quantization == PACKED_MXFP4

    def check_pool(self, key: str, shape: Shape, ranks: int, device: str) -> None:
        if _is_miniature(shape) and device != "cpu":
            raise ConfigError("device: the miniature runs on a CPU only")
        if not _is_miniature(shape) and device == "cpu":
            raise ConfigError(f"device: Kimi K3 has no CPU path. Rehearse with model={MINIATURE}")
        if shape.expert_width % (BLOCK * ranks):
            raise ConfigError(
                f"{key}.tensor_parallel: MXFP4 needs each rank's share of an expert "
                f"({shape.expert_width} / {ranks}) to be a multiple of {BLOCK}"
            )

    def check_arguments(self, key: str, arguments: Mapping[str, Any], shape: Shape) -> None:
        def refuse(argument: str, reason: str) -> None:
            raise ConfigError(f"{key}.{argument}: cannot be set: {reason}")

        for argument, most in ("enable_dbo", 0), ("ubatch_size", 1):
            if (arguments.get(argument) or 0) > most:
                refuse(argument, "K3's tail fusion does not support micro-batching")
        if arguments.get("enable_expert_parallel") and _is_miniature(shape):
            refuse("enable_expert_parallel", "the miniature's kernel holds every expert")
        if not arguments.get("language_model_only", True):
            refuse("language_model_only", "a publish does not carry the vision tower")
        if "backend" in arguments.get("attention_config", {}):
            why = "vLLM refuses it beside the profile's attention_backend. Set that instead"
            refuse("attention_config.backend", why)

    def vllm_objection(self, version: str) -> str | None:
        if version.endswith("+cpu") or Version(version).release >= (0, 35):
            return None
        return (
            f"kimi_k3 on a GPU needs vLLM 0.35 or later, not {version}, whose source appears to "
            "drop the MXFP4 kernel's constants at a reload while captured graphs still read them"
        )

    def kernels_on(
        self, key: str, shape: Shape, engine: Mapping[str, Any], target: Target
    ) -> Kernels:
        attention = selection.attention(shape, engine, target)
        prefill = str(engine["attention_config"]["mla_prefill_backend"]).upper()
        if target.generation != BLACKWELL and ATTENTION in (attention, prefill):
            raise ConfigError(
                f"{key}.profile: kimi_k3's attention kernel, {ATTENTION}, needs "
                f"{GENERATIONS[BLACKWELL]}, and this GPU is SM{target.capability}. For another, "
                "set engine.attention_backend and engine.attention_config.mla_prefill_backend"
            )
        asked = selection.moe_backend(engine)
        if asked == "auto" and target.generation == HOPPER:
            asked = "humming"  # which vLLM prefers to Marlin there
        backend = selection.choose(key, asked, BACKENDS, "K3's MXFP4 experts", target)
        return Kernels(f"MXFP4 experts on {backend.name}, and attention on {attention}")

    def describe(self, shape: Shape, engine: Mapping[str, Any], device: str) -> list[str]:
        predicted = deferral.predict(shape, engine, miniature=_is_miniature(shape))
        opening = "Deferred" if device == "cpu" else "On SM100 (B200, B300), deferred"
        return [f"{opening} finalization will be {predicted}."]

    def plugins(self, shape: Shape) -> list[str]:
        return ["fleet.profiles.kimi_k3.miniature_plugin"] if _is_miniature(shape) else []

    def naming(self, folder: Path, stored: Collection[str]) -> Naming:
        from fleet.profiles.kimi_k3.mxfp4 import KimiK3Naming

        return KimiK3Naming(stored)

    def audit(self, model: "torch.nn.Module", *, sm100: bool, waived: bool) -> Audited:
        return deferral.audit(model, sm100=sm100, waived=waived)


def _is_miniature(shape: Shape) -> bool:
    return shape.model_type == MINIATURE_TYPE


def _load_miniature(name: str) -> Path:
    from fleet.profiles.kimi_k3 import miniature  # which registers it with transformers

    return miniature.cached() if name == MINIATURE else Path(name)
