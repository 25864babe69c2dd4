"""Mistakes that vLLM would only report after minutes of starting, or not at all."""

import os
from collections.abc import Container, Mapping
from importlib import util
from typing import Any

from fleet.config import Config, Pool
from fleet.errors import ConfigError, suggest
from fleet.models.shape import Shape
from fleet.plan import installed, kimi_k3
from fleet.profiles import PROFILES, REFUSED_ENGINE_KEYS, vllm_objection

NVFP4_BLOCK = 16
ROUTED_EXPERTS = "enable_return_routed_experts"

# Those that the plan or the router computes with, and the most that each may be.
_POSITIVE = {"max_num_seqs": 2**31, "kv_cache_memory_bytes": 2**63, "gpu_memory_utilization": 1}
_SECTIONS = {"attention_config", "compilation_config", "kernel_config"}
_SCALARS: dict[str, set[type]] = {
    "int": {int},
    "float": {int, float},
    "bool": {bool},
    "str": {str},
    "None": {type(None)},
}


def check_engine_arguments(prefix: str, arguments: Mapping[str, Any], shape: Shape) -> None:
    known = installed.engine_arguments()
    for key, value in arguments.items():
        if key in REFUSED_ENGINE_KEYS:
            raise ConfigError(f"{prefix}.{key}: cannot be set: {REFUSED_ENGINE_KEYS[key]}")
        if known and key not in known:
            raise ConfigError(f"{prefix}.{key}: vLLM has no such argument.{suggest(key, known)}")
        if known and not _matches(value, known[key]):
            raise ConfigError(f"{prefix}.{key}: expected {known[key]}, not {value!r}")
        if key in _SECTIONS and not isinstance(value, dict):
            raise ConfigError(f"{prefix}.{key}: expected a mapping of keys, not {value!r}")
    for key, holder in ("", arguments), ("kernel_config.", arguments.get("kernel_config", {})):
        if not isinstance(backend := holder.get("moe_backend", ""), str):
            raise ConfigError(f"{prefix}.{key}moe_backend: expected a name, not {backend!r}")
    for key, highest in _POSITIVE.items():
        if isinstance(value := arguments.get(key), int | float) and not 0 < value <= highest:
            raise ConfigError(f"{prefix}.{key}: {value} is out of range")
    if arguments.get("load_format") == "dummy":
        raise ConfigError(f"{prefix}.load_format: version 0 must be the checkpoint, not dummy")
    length = arguments.get("max_model_len", 2)
    limit = length if "hf_overrides" in arguments else shape.max_positions  # those can scale RoPE
    if not (isinstance(length, int) and 2 <= length <= limit):
        raise ConfigError(
            f"{prefix}.max_model_len: must be from 2 to the model's {shape.max_positions:,}, "
            f"not {length!r}"
        )


def _matches(value: object, annotation: str) -> bool:
    """Only scalar types are judged here; vLLM judges the rest when it starts."""
    options = annotation.split(" | ")
    return any(option not in _SCALARS or type(value) in _SCALARS[option] for option in options)


def check_routing(pool: str, engine: Mapping[str, Any], shape: Shape) -> None:
    if engine.get(ROUTED_EXPERTS):
        if not shape.experts:
            raise ConfigError(
                f"pools.{pool}: {ROUTED_EXPERTS} is set, and the model has no experts"
            )
        if engine.get("enable_prefix_caching") is False:
            raise ConfigError(f"pools.{pool}: {ROUTED_EXPERTS} needs enable_prefix_caching")


def check_run_dir(run_dir: str | None) -> None:
    if run_dir and os.path.isfile(os.path.expanduser(run_dir)):
        raise ConfigError(f"run_dir: {run_dir} is a file")


def check_sinks(key: str, sinks: Container[str]) -> None:
    if "wandb" in sinks and not util.find_spec("wandb"):
        raise ConfigError(f"{key}: wandb is not installed")


def check_profile(name: str, config: Config, shape: Shape, device: str) -> None:
    pool, version = config.pools[name], installed.vllm_version()
    if version and (objection := vllm_objection(pool.profile, version)):
        raise ConfigError(f"pools.{name}.profile: {objection}")
    for prefix, arguments in ("engine", config.engine), (f"pools.{name}.engine", pool.engine):
        for key, value in PROFILES[pool.profile].fixed.items():
            if arguments.get(key, value) != value:
                raise ConfigError(f"{prefix}.{key}: the {pool.profile} profile needs {value}")
        if pool.profile == "kimi_k3":
            kimi_k3.check_engine_arguments(prefix, arguments, shape)
    if pool.profile == "kimi_k3":
        kimi_k3.check_model(f"pools.{name}", shape, pool.tensor_parallel, device)
    elif shape.quantization:
        raise ConfigError(
            f"pools.{name}.profile: {pool.profile} needs an unquantized checkpoint, since the "
            f"trainer sends BF16.{' Use kimi_k3.' if shape.latent else ''}"
        )
    elif pool.profile == "nvfp4":
        _check_nvfp4(name, pool, shape)


def _check_nvfp4(name: str, pool: Pool, shape: Shape) -> None:
    if not shape.experts:
        raise ConfigError(f"pools.{name}.profile: nvfp4 quantizes experts, and the model has none")
    if shape.hidden % NVFP4_BLOCK or shape.expert_width % (NVFP4_BLOCK * pool.tensor_parallel):
        raise ConfigError(
            f"pools.{name}.tensor_parallel: NVFP4 needs the hidden size ({shape.hidden}) and each "
            f"rank's share of an expert ({shape.expert_width} / {pool.tensor_parallel}) "
            f"to be multiples of {NVFP4_BLOCK}"
        )


def check_topology(prefix: str, pool: Pool, shape: Shape) -> None:
    def splits_heads(ranks: int) -> bool:
        kv_heads_split = shape.kv_heads % ranks == 0 or ranks % shape.kv_heads == 0
        return shape.heads % ranks == 0 and kv_heads_split

    if not splits_heads(pool.tensor_parallel):
        sizes = ", ".join(str(n) for n in range(1, shape.heads + 1) if splits_heads(n))
        raise ConfigError(
            f"{prefix}.tensor_parallel: {pool.tensor_parallel} does not divide the model's "
            f"{shape.heads} attention heads and {shape.kv_heads} KV heads. Use one of {sizes}."
        )
