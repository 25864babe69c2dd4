"""What each profile asks of vLLM, as plain data."""

from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

EVERY_PROFILE: dict[str, Any] = {
    "dtype": "bfloat16",
    "logprobs_mode": "processed_logprobs",
    "generation_config": "vllm",  # not the checkpoint's sampling defaults
    "disable_log_stats": False,  # the NaN flag travels with the statistics
    "weight_transfer_config": {"backend": "fleet"},
    "worker_extension_cls": "fleet.engine.worker.WorkerExtension",
}

PORTABLE_NVFP4 = "fleet_nvfp4"


@dataclass(frozen=True)
class Profile:
    kernels: str
    """For `fleet check`."""
    peer_gap: float
    """How far the canary's logprobs may lie from those of like replicas."""
    trainer_gap: float
    """And from the trainer's. docs/verify-reloads.md has the noise that both allow for."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """Engine arguments that a config may not change."""
    cuda_defaults: dict[str, Any] = field(default_factory=dict)
    cuda_environment: dict[str, str] = field(default_factory=dict)
    sm100: dict[str, Any] = field(default_factory=dict)
    """Replaces the others on a replica that finds itself on Blackwell."""


PROFILES = {
    "bf16": Profile(kernels="the platform's BF16 kernels", peer_gap=0.25, trainer_gap=0.3),
    "nvfp4": Profile(
        kernels="on SM100, vLLM's nvfp4_per_token on FlashInfer TRTLLM; "
        "elsewhere, experts rounded to NVFP4 on the platform's BF16 kernel",
        peer_gap=0.25,
        trainer_gap=1.0,
        fixed={"quantization": PORTABLE_NVFP4, "enable_expert_parallel": False},
        cuda_defaults={"compilation_config": {"cudagraph_mode": "PIECEWISE"}},
        sm100={"quantization": "nvfp4_per_token", "moe_backend": "flashinfer_trtllm"},
    ),
    "kimi_k3": Profile(
        kernels="on SM100, MXFP4 experts on FlashInfer TRTLLM; for the miniature, plain torch",
        peer_gap=0.25,
        trainer_gap=1.0,
        # vLLM's recipe for Blackwell. Left unset, moe_backend selects TRTLLM.
        cuda_defaults={
            "language_model_only": True,
            "load_format": "fastsafetensors",
            "enable_flashinfer_autotune": False,
            "kv_cache_dtype": "fp8",
            "attention_backend": "TOKENSPEED_MLA",
            "attention_config": {
                "use_prefill_query_quantization": True,
                "mla_prefill_backend": "TOKENSPEED_MLA",
            },
            "enable_prefix_caching": True,
            "prefix_match_unit": 128,
        },
        cuda_environment={"VLLM_ALLREDUCE_USE_FLASHINFER": "1"},
    ),
}


def vllm_objection(profile: str, version: str) -> str | None:
    """Why this build of vLLM cannot serve the profile, if it cannot."""
    if profile == "kimi_k3" and not version.endswith("+cpu") and Version(version).release < (0, 35):
        return (
            f"kimi_k3 on a GPU needs vLLM 0.35, not {version}, whose source appears to drop the "
            "MXFP4 kernel's constants at a reload while captured graphs still read them"
        )
    return None


_OWNED = "the fleet depends on its own value"
_NOT_RELOADED = "a reload would not reach all of the weights in use"
_NOT_THE_MODEL = "version 0 must be the checkpoint that `model` names"
_TOPOLOGY = "size a pool with its `replicas` and `tensor_parallel`"

REFUSED_ENGINE_KEYS: dict[str, str] = {
    **dict.fromkeys(EVERY_PROFILE, _OWNED),
    **dict.fromkeys(["override_generation_config", "skip_tokenizer_init", "runner"], _OWNED),
    **dict.fromkeys(["quantization", "quantization_config"], "the pool's profile chooses it"),
    **dict.fromkeys(["model", "model_weights", "revision", "tokenizer"], _NOT_THE_MODEL),
    **dict.fromkeys(["speculative_config", "cpu_offload_gb", "offload_group_size"], _NOT_RELOADED),
    **dict.fromkeys(["enable_lora", "max_lora_rank", "lora_dtype"], "set the top-level `lora`"),
    **dict.fromkeys(
        ["kv_transfer_config", "kv_offloading_size"], "it could reuse KV across weight versions"
    ),
    **dict.fromkeys(
        [
            "tensor_parallel_size",
            "pipeline_parallel_size",
            "data_parallel_size",
            "prefill_context_parallel_size",
            "distributed_executor_backend",
            "nnodes",
        ],
        _TOPOLOGY,
    ),
    **dict.fromkeys(["max_num_queued_reqs", "max_num_queued_tokens"], "the coordinator queues"),
    "max_logprobs": "the canary needs the default",
    "seed": "set the top-level `seed`",
}
