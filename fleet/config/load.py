"""From a file or a mapping, plus overrides, to a valid Config or one clear message."""

import io
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import reduce
from pathlib import Path
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from fleet.config.environment import Environment, find, leaves
from fleet.config.schema import Config, Task, Train
from fleet.errors import ConfigError, suggest
from fleet.types import MAX_ROLLOUTS, Sampling

_PACKAGED = Path(__file__).with_name("local.yaml")
DEFAULT_CONFIG = _PACKAGED if _PACKAGED.exists() else _PACKAGED.parents[2] / "configs/local.yaml"
"""The repository holds only configs/local.yaml. Building a wheel puts it beside this module."""
MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_LOOKUPS = 1000
"""Of ${...}, counting those that each leads to."""
TOO_DEEP = f"a config is limited to {MAX_DEPTH} levels of nesting"
POOL_NAME = r"\w[\w-]{0,63}"  # it becomes part of file names
TOY = {"steps": 20, "prompts": 4, "max_tokens": 12, "learning_rate": 1e-5, "micro_batch": 16}
"""What `train` defaults to for one-digit sums, and for no other task. 0.1.0 had these for all."""
LORA_RATE_FACTOR = 10
"""An adapter learns best at about this many times the rate that suits all of a model's weights."""

Source = str | os.PathLike[str] | Mapping[str, Any] | Config


def load_config(source: Source, overrides: Sequence[str] = ()) -> Config:
    layers = [_read(source), *map(_parse_override, overrides)]
    for key in (key for layer in layers for key, _ in leaves(layer) if len(key) > MAX_DEPTH):
        raise ConfigError(f"{key[0]}: {TOO_DEEP}")
    config = _resolve(layers)
    if config.train and config.task.dataset == "sums" and not config.task.tools:
        config = _resolve([{"train": TOY}, *layers])
    config.given = frozenset(".".join(map(str, key)) for one in layers for key, _ in leaves(one))
    if config.train and config.lora and "train.learning_rate" not in config.given:
        config.train.learning_rate = round(LORA_RATE_FACTOR * config.train.learning_rate, 12)
    _check_ranges(config)
    _check_pools(config)
    if not config.model.strip():
        raise ConfigError("model: is required")
    if config.resume and not config.run_dir:
        raise ConfigError("resume: needs the run_dir of the run to continue")
    if config.train:
        _check_loop(config.train, config.task)
        _check_teacher(config.train, config.frozen_pools)
    return config


def dump_config(config: Config) -> str:
    """Resolved, but for what came from the environment, which stays as the user wrote it."""
    return OmegaConf.to_yaml(_read(config))


def values_of(config: Config) -> dict[Any, Any]:
    return _plain(OmegaConf.structured(config))


def _resolve(layers: list[dict[Any, Any]]) -> Config:
    merged = reduce(_merge, layers, OmegaConf.structured(Config))
    with _blaming("config"):
        _limit_lookups(_plain(merged))
        environment = Environment.of(_plain(merged))  # first, since an error may quote a value
        config = cast(Config, OmegaConf.to_object(merged))
    resolved = values_of(config)
    environment.values = {key: find(resolved, key) for key in environment.templates}
    config.environment = environment
    return config


def _limit_lookups(written: dict[Any, Any]) -> None:
    """OmegaConf resolves a key anew each time, so a short chain can double at every link."""
    texts = {tuple(map(str, key)): text for key, text in leaves(written) if "${" in str(text)}
    waiting, lookups = [(key, {key}) for key in texts], 0
    while waiting:
        key, trail = waiting.pop()
        if (lookups := lookups + texts[key].count("${")) > MAX_LOOKUPS:
            limit = f"a config is limited to {MAX_LOOKUPS:,} lookups of ${{...}}"
            raise ConfigError(f"{'.'.join(key)}: {limit}, counting those that each leads to")
        for dots, name in re.findall(r"[{:,]\s*(\.*)(\w[\w.\[\]-]*)", texts[key]):
            path = (*key[: -len(dots)], *re.findall(r"[\w-]+", name))
            reached = (other for other in texts if other[: len(path)] == path[: len(other)])
            waiting += ((other, trail | {other}) for other in reached if other not in trail)


def _merge(merged: Any, layer: dict[Any, Any], path: tuple[Any, ...] = ()) -> Any:
    """A leaf at a time, since OmegaConf names no key when a whole section has the wrong type."""
    for key, value in layer.items():
        if key == "engine" and value is None:  # all its lines are commented out
            continue
        if isinstance(value, dict) and value:
            merged = _merge(merged, value, (*path, key))
            continue
        nested = reduce(lambda inner, name: {name: inner}, reversed((*path, key)), value)
        with _blaming(".".join(map(str, (*path, key)))):
            merged.merge_with(nested)
    return merged


def _read(source: Source) -> dict[Any, Any]:
    if isinstance(source, Config):
        return source.environment.unresolve(values_of(source))
    if isinstance(source, Mapping):
        with _blaming("config"):
            return _plain(OmegaConf.create(dict(source)))
    with _blaming(os.fspath(source)):
        with open(source, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{source}: a config is limited to 1 MiB")
        loaded = OmegaConf.load(io.BytesIO(data))  # YAML finds the encoding in the BOM
    if not isinstance(loaded, DictConfig):
        raise ConfigError(f"{source}: expected keys such as 'model:' and 'pools:', found a list")
    return _plain(loaded)


def _parse_override(override: str) -> dict[Any, Any]:
    key, equals, _ = override.partition("=")
    if not (key and equals):
        raise ConfigError(f"{override}: an override has the form key=value")
    with _blaming(key):
        return _plain(OmegaConf.from_dotlist([override]))


def _plain(config: DictConfig) -> dict[Any, Any]:
    return cast(dict[Any, Any], OmegaConf.to_container(config))


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    """Turn what the file system, YAML and OmegaConf raise into one line that names the key."""
    try:
        yield
    except ConfigError:
        raise
    except MissingMandatoryValue as error:
        raise ConfigError(f"{error.full_key}: is required") from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key or place}: {_reword(str(error))}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{place}{line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{place}: not UTF-8 text at byte {error.position}") from None
    except RecursionError:
        raise ConfigError(f"{place}: {TOO_DEEP}") from None
    except OSError as error:
        raise ConfigError(f"{place}: {error.strerror or error}") from None
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{place}: {_reword(str(error))}") from None


def _reword(message: str) -> str:
    """OmegaConf speaks of our classes, which mean nothing to the author of a YAML file."""
    message = message.splitlines()[0]
    message = re.sub(r"Key '.*?' not in '\w+'\.?", "unknown key.", message)
    no_mapping = r"not a subclass of|Cannot assign \w+ to Dict|incompatible container"
    return "expected a mapping of keys" if re.search(no_mapping, message) else message


def _check_ranges(section: Any, prefix: str = "") -> None:
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        if is_dataclass(value):
            _check_ranges(value, f"{key}.")
        elif value is not None and "range" in field.metadata:
            low, high = field.metadata["range"]
            if not low <= value <= high:
                raise ConfigError(f"{key}: must be from {low:,} to {high:,}, not {value}")


def _check_loop(train: Train, task: Task) -> None:
    if (rollouts := train.prompts * train.samples) > MAX_ROLLOUTS:
        raise ConfigError(f"train.prompts: prompts x samples is limited to {MAX_ROLLOUTS:,}")
    if train.updates > rollouts:
        raise ConfigError(f"train.updates: a batch has only {rollouts:,} rollouts to divide")
    sampled: dict[str, dict[str, Any]] = {
        "train.stop": {"stop": train.stop},
        "task.eval_temperature": {"temperature": task.eval_temperature or 0},
    }
    for key, given in sampled.items():
        try:
            Sampling(**given)
        except ValueError as error:
            raise ConfigError(f"{key}: {str(error).partition(' ')[2]}") from None


def _check_pools(config: Config) -> None:
    if not config.pools:
        raise ConfigError("pools: at least one pool is required")
    for name, pool in config.pools.items():
        if not re.fullmatch(POOL_NAME, name):
            raise ConfigError(f"pools.{name}: a name is up to 64 letters, digits, '_' or '-'")
        _check_ranges(pool, f"pools.{name}.")
        if pool.model is not None and not pool.model.strip():
            raise ConfigError(f"pools.{name}.model: is empty")
        if pool.model is None and pool.chat_template_kwargs:
            raise ConfigError(
                f"pools.{name}.chat_template_kwargs: is for a frozen pool. Set the top-level one"
            )
    if not config.policy_pools:
        raise ConfigError("pools: each has a model of its own, so none serves the top-level model")
    if config.weights.rolling and not config.max_staleness:
        raise ConfigError("weights.rolling: needs max_staleness of 1 or more, to go on serving")
    if config.colocate and config.max_staleness:
        raise ConfigError("colocate: needs max_staleness of 0, since replicas sleep in an update")
    total = sum(pool.replicas for pool in config.policy_pools.values())
    if config.recovery.min_replicas > total:
        raise ConfigError(f"recovery.min_replicas: the policy's pools have only {total} in all")
    chosen = {"train": config.train and config.train.pool, "serve": config.serve.pool}
    for section, wanted in chosen.items():
        if isinstance(wanted, str) and wanted not in config.pools:
            hint = suggest(wanted, config.pools)
            raise ConfigError(f"{section}.pool: no pool is named '{wanted}'.{hint}")
        if wanted in config.frozen_pools:
            raise ConfigError(f"{section}.pool: {wanted} is frozen, and does not serve the policy")


def _check_teacher(train: Train, frozen: Collection[str]) -> None:
    if train.algorithm != "distill":
        if train.teacher is not None:
            raise ConfigError("train.teacher: is only for train.algorithm=distill")
        if train.samples == 1:
            raise ConfigError("train.samples: must be from 2, for rewards to be compared")
    elif not frozen:
        raise ConfigError("train.algorithm: distill needs a teacher: a pool with its own model")
    elif train.teacher not in frozen and (train.teacher is not None or len(frozen) > 1):
        raise ConfigError(f"train.teacher: expected a frozen pool, one of {', '.join(frozen)}")
