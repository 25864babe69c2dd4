"""What the kimi_k3 profile needs of a config, and what it will then do."""

from collections.abc import Mapping
from typing import Any

from fleet import deferral, miniature
from fleet.errors import ConfigError
from fleet.models.shape import PACKED_MXFP4, Shape
from fleet.types import DeferralStatus

MXFP4_BLOCK = 32
TRTLLM_HIDDEN_TILE = 256


def check_model(prefix: str, shape: Shape, ranks: int, device: str) -> None:
    if not (shape.latent and shape.quantization == PACKED_MXFP4):
        raise ConfigError(f"{prefix}.profile: kimi_k3 needs K3's latent MoE, with MXFP4 experts")
    if _is_miniature(shape) and device != "cpu":
        raise ConfigError("device: the miniature runs on a CPU only")
    if not _is_miniature(shape) and device == "cpu":
        raise ConfigError(f"device: Kimi K3 has no CPU path. Rehearse with model={miniature.NAME}")
    if shape.expert_width % (MXFP4_BLOCK * ranks):
        raise ConfigError(
            f"{prefix}.tensor_parallel: MXFP4 needs each rank's share of an expert "
            f"({shape.expert_width} / {ranks}) to be a multiple of {MXFP4_BLOCK}"
        )


def check_engine_arguments(prefix: str, arguments: Mapping[str, Any], shape: Shape) -> None:
    micro_batching = "K3's tail fusion does not support micro-batching"
    for key, refused, reason in (
        ("enable_dbo", arguments.get("enable_dbo"), micro_batching),
        ("ubatch_size", arguments.get("ubatch_size", 0) > 1, micro_batching),
        (
            "enable_sleep_mode",
            arguments.get("enable_sleep_mode"),
            "vLLM 0.32 refuses it with K3's tail fusion, and the fleet's engines never sleep",
        ),
        (
            "enable_expert_parallel",
            arguments.get("enable_expert_parallel") and _is_miniature(shape),
            "the miniature's kernel holds every expert",
        ),
        (
            "language_model_only",
            not arguments.get("language_model_only", True),
            "a publish does not carry the vision tower",
        ),
        (
            "attention_config.backend",
            "backend" in arguments.get("attention_config", {}),
            "vLLM refuses it beside the profile's attention_backend. Set that instead",
        ),
    ):
        if refused:
            raise ConfigError(f"{prefix}.{key}: cannot be set: {reason}")


def predict_deferral(shape: Shape, engine: Mapping[str, Any]) -> DeferralStatus:
    """For the real model, on SM100."""
    backend = engine.get("kernel_config", {}).get("moe_backend", "auto")
    if engine.get("moe_backend", "auto") != "auto":
        backend = engine["moe_backend"]
    backend = backend.lower().replace("-", "_")  # as vLLM reads it
    experts = deferral.TRTLLM_MXFP4 if backend in ("auto", "flashinfer_trtllm") else backend
    return deferral.Conditions(
        experts=deferral.MINIATURE if _is_miniature(shape) else experts,
        ranks=engine["tensor_parallel_size"],
        sm100=True,
        other_parallelism=engine.get("enable_expert_parallel", False),
        shared_experts=shape.shared_experts > 0,
        padded=not _is_miniature(shape) and shape.latent % TRTLLM_HIDDEN_TILE > 0,
    ).verdict()


def _is_miniature(shape: Shape) -> bool:
    return shape.model_type == miniature.MODEL_TYPE
