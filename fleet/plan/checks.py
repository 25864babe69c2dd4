"""Mistakes that vLLM would only report after minutes of starting, or not at all."""

from collections.abc import Mapping
from typing import Any

from fleet.config import Pool
from fleet.errors import ConfigError, suggest
from fleet.model import Shape
from fleet.plan import installed
from fleet.profiles import REFUSED_ENGINE_KEYS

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
