"""Who may write to a run directory, and where a resumed run takes up."""

import fcntl
import os
import time
from pathlib import Path
from typing import BinaryIO, NamedTuple

import yaml

from fleet.errors import ConfigError
from fleet.runs import reader, records

HANDOVER_SECONDS = 5  # for the coordinator of a killed driver to follow it


class Progress(NamedTuple):
    steps: int = 0
    version: int = 0
    calls: int = 0


def claim(folder: Path, steps: BinaryIO, config_yaml: str, *, resume: bool) -> Progress:
    """The claim is a lock on the open file of steps, so it ends however the writer does."""
    deadline = time.monotonic() + (HANDOVER_SECONDS if resume else 0.2)
    while not _lock(steps, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            raise ConfigError(f"run_dir: another run is writing to {folder}")
        time.sleep(0.05)
    config, events = folder / records.CONFIG, folder / records.EVENTS
    if config.exists() and not events.exists():
        raise ConfigError(f"run_dir: a run would overwrite {config}")
    progress = _progress(folder) if events.exists() else Progress()
    if not progress.steps and any((folder / records.CHECKPOINTS).glob("step-*")):
        raise ConfigError(f"run_dir: {folder} holds checkpoints, but not the steps that made them")
    if not events.exists():
        return progress
    if progress != Progress():
        if not resume:
            raise ConfigError(
                f"run_dir: {folder} already holds a run. Choose another, or pass resume=true."
            )
        try:
            before, now = (yaml.safe_load(y)["model"] for y in (config.read_bytes(), config_yaml))
        except (yaml.YAMLError, LookupError, TypeError):
            raise ConfigError(f"run_dir: {config} is damaged: it names no model") from None
        if before != now:
            raise ConfigError(f"model: the run in {folder} is of {before}, not {now}")
    for file in (folder / records.STEPS, events):  # or the next line would join a torn one
        os.truncate(file, file.read_bytes().rfind(b"\n") + 1)
    return progress


def is_claimed(folder: Path) -> bool:
    with open(folder / records.STEPS, "rb") as steps:
        return not _lock(steps, fcntl.LOCK_SH)


def _lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _progress(folder: Path) -> Progress:
    try:
        steps, events = reader.read_steps(folder), reader.read_events(folder)
    except ValueError as error:
        raise ConfigError(f"run_dir: the records in {folder} are damaged: {error}") from None
    version = max((e["version"] for e in events if e["event"] == "published"), default=0)
    return Progress(len(steps), version, steps[-1]["calls"] if steps else 0)
