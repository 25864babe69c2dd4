"""Mistakes that vLLM would only report after minutes of starting, or not at all."""

import os
from collections.abc import Container, Iterable, Mapping
from importlib import util
from pathlib import Path
from typing import Any

from fleet.config import Config, Pool
from fleet.errors import ConfigError, suggest
from fleet.models.model import Model, fetch
from fleet.models.shape import Shape
from fleet.models.vision import Vision, has_processor
from fleet.plan import installed
from fleet.profiles import EVERY_PROFILE, PROFILES
from fleet.profiles.selection import ATTENTION_BACKENDS, MOE_BACKENDS, as_vllm_reads

ROUTED_EXPERTS = "enable_return_routed_experts"
PROCESSOR_OPTIONS = "mm_processor_kwargs"

_OWNED = "the fleet depends on its own value"
_NOT_RELOADED = "a reload would not reach all of the weights in use"
_NOT_THE_MODEL = "version 0 must be the checkpoint that `model` names"
_STALE_KV = "it could reuse KV across weight versions"
_TOPOLOGY = "size a pool with its `replicas` and `tensor_parallel`"

REFUSED_ENGINE_KEYS: dict[str, str] = {
    **dict.fromkeys(EVERY_PROFILE, _OWNED),
    **dict.fromkeys(["override_generation_config", "skip_tokenizer_init", "runner"], _OWNED),
    **dict.fromkeys(["quantization", "quantization_config"], "the pool's profile chooses it"),
    **dict.fromkeys(["model", "model_weights", "revision", "tokenizer"], _NOT_THE_MODEL),
    **dict.fromkeys(["speculative_config", "cpu_offload_gb", "offload_group_size"], _NOT_RELOADED),
    **dict.fromkeys(["enable_lora", "max_lora_rank", "lora_dtype"], "set the top-level `lora`"),
    "lora_target_modules": "the trainer's adapter decides which layers have one",
    **dict.fromkeys(["kv_transfer_config", "kv_offloading_size"], _STALE_KV),
    **dict.fromkeys(["tensor_parallel_size", "pipeline_parallel_size", "nnodes"], _TOPOLOGY),
    **dict.fromkeys(["data_parallel_size", "prefill_context_parallel_size"], _TOPOLOGY),
    "distributed_executor_backend": _TOPOLOGY,
    **dict.fromkeys(["max_num_queued_reqs", "max_num_queued_tokens"], "the coordinator queues"),
    "enable_eplb": "it moves experts between ranks, and each rank reloads those it started with",
    "max_logprobs": "the canary needs the default",
    "seed": "set the top-level `seed`",
}

# What transformers takes for itself or gives to every chat template.
REFUSED_TEMPLATE_KEYS = {
    *("self", "conversation", "conversations", "messages", "tools", "documents", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "tokenize", "tokenizer_kwargs", "padding"),
    *("truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
}

# Arguments that the plan or the router computes with, and the most that each may be.
_POSITIVE = {"max_num_seqs": 2**31, "kv_cache_memory_bytes": 2**63, "gpu_memory_utilization": 1}
_SECTIONS = {"attention_config", "compilation_config", "kernel_config", "limit_mm_per_prompt"}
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
        if not isinstance(backend := holder.get("moe_backend", "auto"), str):
            raise ConfigError(f"{prefix}.{key}moe_backend: expected a name, not {backend!r}")
        if (name := as_vllm_reads(backend)) not in MOE_BACKENDS:
            hint = suggest(name, MOE_BACKENDS) or f" It has {', '.join(MOE_BACKENDS)}."
            raise ConfigError(f"{prefix}.{key}moe_backend: vLLM has no {backend!r}.{hint}")
    _check_attention(f"{prefix}.attention_backend", arguments.get("attention_backend"))
    nested = arguments.get("attention_config", {}).get("backend")
    _check_attention(f"{prefix}.attention_config.backend", nested)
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


def _check_attention(key: str, backend: object) -> None:
    if backend is not None and (name := str(backend).upper()) not in ATTENTION_BACKENDS:
        hint = suggest(name, ATTENTION_BACKENDS) or f" It has {', '.join(ATTENTION_BACKENDS)}."
        raise ConfigError(f"{key}: vLLM has no {backend!r}.{hint}")


def _matches(value: object, annotation: str) -> bool:
    """Only scalar types are judged here; vLLM judges the rest when it starts."""
    options = annotation.split(" | ")
    return any(option not in _SCALARS or type(value) in _SCALARS[option] for option in options)


def check_kv_cache(name: str, config: Config, sequence_bytes: int, length: int) -> None:
    """On GPUs, where the size is each rank's."""
    key, own = "kv_cache_memory_bytes", config.pools[name].engine
    if (asked := (config.engine | own).get(key)) and asked < sequence_bytes:
        prefix = f"pools.{name}.engine" if key in own else "engine"
        raise ConfigError(
            f"{prefix}.{key}: one sequence of {length:,} tokens takes {sequence_bytes:,} bytes on "
            f"each rank of {name}, and this is {asked:,}. Raise it, or lower engine.max_model_len"
        )


def check_experts(pool: str, engine: Mapping[str, Any], shape: Shape) -> None:
    if engine.get("enable_expert_parallel") and shape.experts < engine["tensor_parallel_size"]:
        raise ConfigError(
            f"pools.{pool}: enable_expert_parallel needs an expert for each rank, "
            f"and the model has {shape.experts or 'none'}"
        )
    if engine.get(ROUTED_EXPERTS) and not shape.experts:
        raise ConfigError(f"pools.{pool}: {ROUTED_EXPERTS} is set, and the model has no experts")
    if engine.get(ROUTED_EXPERTS) and engine.get("enable_prefix_caching") is False:
        raise ConfigError(f"pools.{pool}: {ROUTED_EXPERTS} needs enable_prefix_caching")


def check_run_dir(run_dir: str | None) -> None:
    if run_dir and os.path.isfile(os.path.expanduser(run_dir)):
        raise ConfigError(f"run_dir: {run_dir} is a file")


def check_sinks(key: str, sinks: Container[str]) -> None:
    if "wandb" in sinks and not util.find_spec("wandb"):
        raise ConfigError(f"{key}: wandb is not installed")


def check_chat_template_kwargs(keys: Iterable[str], prefix: str = "") -> None:
    if refused := REFUSED_TEMPLATE_KEYS.intersection(keys):
        raise ConfigError(
            f"{prefix}chat_template_kwargs.{min(refused)}: cannot be set: it is an argument of "
            "apply_chat_template. Give only the template's own variables, "
            "such as enable_thinking"
        )


def check_profile_names(config: Config) -> None:
    for name, pool in config.pools.items():
        if pool.profile not in PROFILES:
            raise ConfigError(
                f"pools.{name}.profile: expected one of {', '.join(PROFILES)}, "
                f"not '{pool.profile}'.{suggest(pool.profile, PROFILES)}"
            )


def check_profile(name: str, config: Config, shape: Shape, device: str) -> None:
    pool, version = config.pools[name], installed.vllm_version()
    profile, key = PROFILES[pool.profile], f"pools.{name}"
    if version and (objection := profile.vllm_objection(version)):
        raise ConfigError(f"{key}.profile: {objection}")
    for prefix, arguments in ("engine", config.engine), (f"{key}.engine", pool.engine):
        for argument, value in profile.fixed.items():
            if arguments.get(argument, value) != value:
                raise ConfigError(f"{prefix}.{argument}: the {profile.name} profile needs {value}")
        profile.check_arguments(prefix, arguments, shape)
    as_stored = pool.model is not None and profile.name == Pool.profile  # vLLM reads the format
    if not (as_stored or profile.accepts(shape)):
        advice = next((f" Use {p.name}." for p in PROFILES.values() if p.accepts(shape)), "")
        raise ConfigError(f"{key}.profile: {profile.name} needs {profile.checkpoint}.{advice}")
    profile.check_pool(key, shape, pool.tensor_parallel, device)


def check_pool_model(name: str, config: Config, shape: Shape) -> None:
    pool, key = config.pools[name], f"pools.{name}"
    if pool.model is None:
        if PROCESSOR_OPTIONS in pool.engine:
            raise ConfigError(
                f"{key}.engine.{PROCESSOR_OPTIONS}: set it in the top-level engine, since the "
                "trainer and every pool must see an image alike"
            )
        return
    check_chat_template_kwargs(pool.chat_template_kwargs, f"{key}.")
    length = 0 if "max_model_len" in pool.engine else config.engine.get("max_model_len", 0)
    if length > shape.max_positions:
        raise ConfigError(
            f"{key}.engine.max_model_len: set it, since the pool's model takes "
            f"{shape.max_positions:,} tokens and not {length:,}"
        )


def check_processor(prefix: str, model: Model, engine: Mapping[str, Any]) -> None:
    """Of a pool that takes images. Trying options imports transformers, so only if it has any."""
    if Path(model.name).is_absolute() and not has_processor(Path(model.name)):
        raise ConfigError(
            f"{prefix}model: it takes images, and its folder has no processor. "
            f"Save one there with save_pretrained, or set {prefix}engine.language_model_only: true"
        )
    if options := engine.get(PROCESSOR_OPTIONS):
        trust = bool(engine.get("trust_remote_code"))
        try:
            Vision(fetch(model, weights=False), options, trust).check_options()
        except ValueError as error:
            raise ConfigError(f"{prefix}engine.{PROCESSOR_OPTIONS}: {error}") from None


def check_one_export(config: Config) -> None:
    """A publish is exported once, and every pool loads the same bytes."""
    first, *others = (PROFILES[pool.profile] for pool in config.policy_pools.values())
    for other in others:
        if type(other).naming is not type(first).naming:
            raise ConfigError(
                f"pools: {first.name} and {other.name} export weights differently, "
                "so one fleet cannot have both"
            )


def check_colocation(config: Config) -> None:
    """On GPUs."""
    for name, pool in config.pools.items():
        if not (config.engine | pool.engine).get("enable_sleep_mode", True):
            prefix = f"pools.{name}.engine" if "enable_sleep_mode" in pool.engine else "engine"
            raise ConfigError(f"{prefix}.enable_sleep_mode: colocate needs it, to free the GPUs")
    if not (train := config.train):
        return
    if train.gpus_per_worker == 0:
        raise ConfigError("train.gpus_per_worker: cannot be 0, since colocate trains on the GPUs")
    ranks = sum(pool.replicas * pool.tensor_parallel for pool in config.pools.values())
    if train.workers > ranks:
        raise ConfigError(
            f"train.workers: colocate puts each worker on the GPU of a replica's rank, "
            f"and the pools have {ranks} in all, not {train.workers}"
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
