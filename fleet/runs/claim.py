"""Who may write to a run directory, and where a resumed run takes up."""

import fcntl
import json
import os
import time
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from fleet.errors import ConfigError
from fleet.runs import records
from fleet.runs.parts import Parts

HANDOVER_SECONDS = 5  # for the coordinator of a killed driver to follow it


class Progress(NamedTuple):
    steps: int = 0
    version: int = 0
    calls: int = 0
    open_step: dict[str, Any] | None = None
    """The record of a step that has not ended."""
    ended: tuple[dict[str, Any], ...] = ()
    """Those of the others."""


def claim(folder: Path, steps: BinaryIO, *, resume: bool) -> Progress:
    """The claim is a lock on the open file of steps, so it ends however the writer does."""
    deadline = time.monotonic() + (HANDOVER_SECONDS if resume else 0.2)
    while not _lock(steps, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            raise ConfigError(f"run_dir: another run is writing to {folder}")
        time.sleep(0.05)
    config, events = folder / records.CONFIG, folder / records.EVENTS
    if config.exists() and not events.exists():
        raise ConfigError(f"run_dir: a run would overwrite {config}")
    progress = progress_of(folder)
    if not progress.steps and any((folder / records.CHECKPOINTS).glob("step-*")):
        raise ConfigError(f"run_dir: {folder} holds checkpoints, but not the steps that made them")
    if not events.exists():
        return progress
    if progress != Progress() and not resume:
        raise ConfigError(
            f"run_dir: {folder} already holds a run. Choose another, or pass resume=true."
        )
    for file in (folder / records.STEPS, events):  # or the next line would join a torn one
        os.truncate(file, file.read_bytes().rfind(b"\n") + 1)
    return progress


def progress_of(folder: Path) -> Progress:
    if not all((folder / name).exists() for name in (records.STEPS, records.EVENTS)):
        return Progress()
    try:
        steps, events = records.read_steps(folder), records.read_events(folder)
        step = len(steps) + 1
        # A kill may have come between the saving of the rows and of their counts.
        saved = Parts(folder, step).record(), json.loads(_read(folder / records.OPEN_STEP) or "{}")
        unended = [record for record in saved if record and record["step"] == step]
        counted = int(_read(folder / records.CALLS).strip(b"\0") or 0)  # a power cut leaves zeros
    except ValueError as error:
        raise ConfigError(f"run_dir: the records in {folder} are damaged: {error}") from None
    return Progress(
        steps=len(steps),
        version=max((e["version"] for e in events if e["event"] == "published"), default=0),
        calls=max([counted, *(record["calls"] for record in steps[-1:] + unended)]),
        open_step=max(unended, key=lambda record: record["seconds"]["step"], default=None),
        ended=tuple(steps),
    )


def is_claimed(folder: Path) -> bool:
    with open(folder / records.STEPS, "rb") as steps:
        return not _lock(steps, fcntl.LOCK_SH)


def _lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""
