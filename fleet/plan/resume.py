"""Refuse to resume a run with another model, other data or another way of sampling."""

import hashlib
import json
import logging
import os
import re
from collections import ChainMap
from collections.abc import Iterator
from copy import deepcopy
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
import yaml
from huggingface_hub import try_to_load_from_cache
from omegaconf import MISSING

from fleet.config import Config
from fleet.config.data_files import matches, names_files, names_in
from fleet.config.environment import find, put
from fleet.config.load import TOY, values_of
from fleet.config.schema import Lora
from fleet.errors import ConfigError, describe
from fleet.runs import records
from fleet.runs.claim import Progress, progress_of
from fleet.runs.records import run_folder

# The other keys say where and how fast a run goes, or tune its optimizer.
FIXED = ("model", "seed", "guards", "max_staleness", "chat_template_kwargs")
FIXED_IN_TRAIN = ("prompts", "samples", "max_tokens", "stop", "temperature", "layers")
FIXED_IN_ENGINE = ["disable_sliding_window", "hf_config_path", "hf_overrides", "kv_cache_dtype"]
FIXED_IN_ENGINE += [
    "logits_processors",
    "mm_processor_kwargs",
    "tokenizer_mode",
    "tokenizer_revision",
]
FIXED_IN_FROZEN_POOL = ("model", "chat_template_kwargs")
FREE_IN_TASK = ("eval_every", "eval_samples", "eval_temperature", "workers")
FREE_IN_OPTIONS = ("cache_dir", "keep_in_memory", "num_proc", "storage_options", "token")
DATA = ("task.dataset", "task.held_out")
OPTIMIZER_STATE = ("optimizer", "trainer.pt")  # in a checkpoint, now and in release 0.1.0
FORMER_DEFAULTS: dict[str, dict[str, Any]] = {"train": TOY, "task": {"split": "position"}}
"""The defaults of earlier releases. A run that had one keeps it, unless the key is given."""
SAMPLES, SAMPLE_BYTES = 16, 4096  # of each file of weights, which may be too large to read whole

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """One start of a run: the first, or a resume."""

    values: dict[str, Any]
    """Its saved config."""
    event: dict[str, Any]
    """Its `run_opened` event."""


def resumed(config: Config) -> tuple[Config, dict[str | None, str | None]]:
    """The config to go on with, and the pinned revisions. Raises if a fixed key changed.

    The revisions are by frozen pool, and the policy's is under None.
    """
    if not (config.resume and (starts := _starts(run_folder(config.run_dir)))):
        return config, {}
    config = _with_former_defaults(config, starts[-1].values)
    now, contents = _fixed_values(values_of(config)), _contents(config)
    for start in starts:  # each key is held to the first start that had it
        now = _compare(start, now, contents)
    _check_adapter(config)
    commit = next(filter(None, (s.event.get("dataset_revision") for s in starts)), None)
    if commit and "${" not in commit:  # or it came from the environment, and was compared above
        config.task.options["revision"] = commit
    frozen = ChainMap(*(start.event.get("pool_revisions", {}) for start in starts))
    return config, {None: starts[0].event.get("revision"), **frozen}


def has_begun(config: Config) -> bool:
    """A job that may be restarted sets `resume` from its first start."""
    return config.resume and progress_of(run_folder(config.run_dir)) != Progress()


def identity(config: Config) -> dict[str, Any]:
    """For the `run_opened` event: what a later start must match, and no saved config says."""
    now = _fixed_values(values := values_of(config))
    saved = _fixed_values(config.environment.unresolve(values))
    return {
        "dataset_revision": _dataset_revision(config),
        "contents": _contents(config),
        "digests": {key: _digest(key, now[key]) for key in now if now[key] != saved.get(key)},
    }


def forget_environment(config: Config, folder: Path) -> None:
    """Remove environment variables' values from a config.yaml that the first release wrote."""
    first = _starts(folder)[:1] if config.resume and config.environment.templates else []
    for values, event in first:
        if "config" not in event:
            for key, template in config.environment.templates.items():
                if isinstance(old := find(values, key), str | dict | list) and old != MISSING:
                    put(values, key, template)
            text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
            records.replace(folder / records.CONFIG, text.encode())


def _starts(folder: Path) -> list[Start]:
    """Oldest first. There are none until the run has recorded something."""
    if progress_of(folder) == Progress():
        return []
    events = records.read_events(folder)
    # config.yaml is that of the last start to find the directory unused.
    early = takewhile(lambda e: e["step"] == 1 and e["event"] != "published", events)
    opened = {
        event.get("config", records.CONFIG): event
        for event in (*early, *(e for e in events if "config" in e))
        if event["event"] == "run_opened"
    }
    later = sorted((folder / records.STARTS).glob("config-*.yaml"), key=lambda f: f.stem.zfill(20))
    return [
        Start(_saved(file), opened.get(str(file.relative_to(folder)), {}))
        for file in (folder / records.CONFIG, *later)
    ]


def _saved(file: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(file.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"run_dir: cannot read {file}: {describe(error)}") from None
    if not (isinstance(values, dict) and "model" in values):
        raise ConfigError(f"run_dir: {file} is damaged: it names no model")
    if isinstance(task := values.get("task"), dict):
        task.setdefault("split", FORMER_DEFAULTS["task"]["split"])
        task.setdefault("max_prompt_tokens", None)  # leaving rows out would change every draw
    return values


def _with_former_defaults(config: Config, saved: dict[str, Any]) -> Config:
    config = deepcopy(config)
    for name, defaults in FORMER_DEFAULTS.items():
        for key, former in defaults.items():
            section, path = getattr(config, name), f"{name}.{key}"
            left_out = section and path not in config.given
            if left_out and find(saved, (name, key)) == former != getattr(section, key):
                logger.info("%s stays %s for this run, though its default changed", path, former)
                setattr(section, key, former)
    return config


def _fixed_values(values: dict[str, Any]) -> dict[str, Any]:
    """By key, the values that a resume may not change.

    A saved config may lack a key that is newer, or hold a template in place of a section.
    """

    def section(holder: dict[str, Any], name: str) -> dict[str, Any]:
        return found if isinstance(found := holder.get(name), dict) else {}

    fixed = {key: values[key] for key in FIXED if key in values}
    pools, train = section(values, "pools"), section(values, "train")
    for name in pools:
        pool = section(pools, name)
        engine = section(values, "engine") | section(pool, "engine")
        fixed[f"pools.{name}.profile"] = pool.get("profile")
        fixed |= {f"pools.{name}.engine.{key}": engine.get(key) for key in FIXED_IN_ENGINE}
        if pool.get("model"):
            fixed |= {f"pools.{name}.{key}": pool.get(key) for key in FIXED_IN_FROZEN_POOL}
    policy = (section(pools, name) for name in pools if f"pools.{name}.model" not in fixed)
    fixed["pools"] = sorted({str(pool.get("profile")) for pool in policy})
    for user in ("train", "serve"):
        if len(fixed["pools"]) > 1 and (chosen := section(values, user).get("pool")):
            fixed[f"{user}.pool"] = chosen
    if train:
        task = section(values, "task")
        fixed |= {f"task.{key}": task[key] for key in task if key not in FREE_IN_TASK}
        options = section(task, "options").items()
        fixed["task.options"] = {k: v for k, v in options if k not in FREE_IN_OPTIONS}
        fixed |= {f"train.{key}": train[key] for key in FIXED_IN_TRAIN if key in train}
    return fixed


def _compare(start: Start, now: dict[str, Any], contents: dict[str, str]) -> dict[str, Any]:
    """Raises if a key differs. Returns the keys that this start did not record."""
    before, unknown = _fixed_values(start.values), {}
    earlier_contents, digests = (start.event.get(name, {}) for name in ("contents", "digests"))
    for key, value in now.items():
        if key in earlier_contents and key in contents:
            if earlier_contents[key] != contents[key]:
                _refuse(key, f"{value} does not hold what the run began with")
            if key in DATA:  # which may have moved
                continue
        if key in digests:
            if digests[key] != _digest(key, value):
                _refuse(key, "the run began with another value, from the environment")
        elif key not in before or (before[key] != value and "${" in str(before[key])):
            unknown[key] = value
        elif before[key] != value:
            _refuse(key, f"the run began with {before[key]!r}, not {value!r}")
        elif key in contents and key not in earlier_contents:  # the first release noted none
            unknown[key] = value
    return unknown


def _check_adapter(config: Config) -> None:
    """Only a checkpoint tells: for any other trainer, `lora` just makes room, and may change."""
    checkpoints = (run_folder(config.run_dir) / records.CHECKPOINTS).glob("step-*")
    ours = [one for one in checkpoints if any((one / name).exists() for name in OPTIMIZER_STATE)]
    if not (config.train and ours):
        return
    if not (file := max(ours) / "adapter_config.json").exists():
        if config.lora:
            _refuse("lora", "the run trains the model's own weights, as with lora: null")
        return
    try:
        saved = json.loads(file.read_bytes())
        began = Lora(saved["r"], saved["lora_alpha"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"run_dir: cannot read {file}: {describe(error)}") from None
    if began != config.lora:
        _refuse("lora", f"the run began with rank {began.rank} and alpha {began.alpha:g}")


def _refuse(key: str, difference: str) -> None:
    raise ConfigError(f"{key}: {difference}. Put it back to resume, or choose another run_dir.")


def _digest(key: str, value: Any) -> str:
    """Slow, so that a value is hard to guess from it."""
    text = json.dumps(value, sort_keys=True, default=str).encode()
    return hashlib.scrypt(text, salt=key.encode(), n=1 << 14, r=8, p=1, dklen=16).hex()


def _contents(config: Config) -> dict[str, str]:
    """A digest for each key that names local files or a folder."""
    task, named = config.task, {"model": _existing(config.model)}
    for name, pool in config.frozen_pools.items():
        named[f"pools.{name}.model"] = _existing(str(pool.model))
    if config.train and task.dataset not in ("sums", "shapes"):
        named["task.dataset"] = _data_paths(task.dataset)
        if not isinstance(task.held_out, int) and names_files(task.held_out):
            named["task.held_out"] = _data_paths(task.held_out)
    return {key: _digest_of_files(key, paths) for key, paths in named.items() if paths}


def _existing(name: str) -> list[Path]:
    return [Path(path)] if os.path.exists(path := os.path.expanduser(name)) else []


def _data_paths(value: str | list[str]) -> list[Path]:
    find_all = matches if names_files(value) else _existing
    return [path for name in names_in(value) for path in find_all(name)]


def _digest_of_files(key: str, paths: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for number, path in enumerate(paths):
        if number:  # where one file ends and the next begins
            digest.update(digest.digest())
        try:
            for piece in _model_bytes(path) if key.endswith("model") else _data_bytes(path):
                digest.update(piece)
        except OSError as error:
            raise ConfigError(f"{key}: cannot read {path}: {describe(error)}") from None
    return digest.hexdigest()


def _model_bytes(folder: Path) -> Iterator[bytes]:
    for file in sorted(folder.glob("*.safetensors")):
        size = file.stat().st_size
        with open(file, "rb", buffering=0) as weights:
            for sample in range(SAMPLES):
                yield os.pread(weights.fileno(), SAMPLE_BYTES, size * sample // SAMPLES)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        yield from _data_bytes(folder / name)


def _data_bytes(path: Path) -> Iterator[bytes]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            if not child.name.startswith("."):
                yield from _data_bytes(child)
    elif path.exists():
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")


def _dataset_revision(config: Config) -> str | None:
    """The hub commit that `datasets` has just loaded, which it notes in the hub's cache."""
    name, revision = config.task.dataset, config.task.options.get("revision")
    if not (config.train and isinstance(name, str)) or os.path.exists(name):
        return None
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return None
    revision = revision and str(revision)
    card = try_to_load_from_cache(name, "README.md", revision=revision, repo_type="dataset")
    return Path(card).parent.name if isinstance(card, str) else None
