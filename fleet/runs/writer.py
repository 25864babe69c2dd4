"""The one writer of a run directory."""

import itertools
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from fleet.errors import ConfigError, FleetError, describe, masked
from fleet.runs import records
from fleet.runs.claim import Progress, claim
from fleet.runs.parts import Parts
from fleet.types import ErrorKind, Rollout

SAVE_SECONDS = 2.0
BEHIND_SECONDS = 4.0  # rollouts wait for a disk that has fallen so far behind


@dataclass
class Counts:
    rollouts: int = 0
    tokens: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    retried: Counter[str] = field(default_factory=Counter)

    def add(self, rollout: Rollout) -> None:
        self.rollouts += 1
        self.tokens += len(rollout.token_ids)
        if rollout.error:
            self.errors[rollout.error.value] += 1

    def record(self) -> dict[str, Any]:
        return {
            "rollouts": self.rollouts,
            "tokens": self.tokens,
            "non_finite": self.errors[ErrorKind.NON_FINITE],
            "errors": dict(self.errors),
            "retried": dict(self.retried),
        }


@dataclass
class Tally:
    """One step's counts for one tag, in all and by replica."""

    total: Counts = field(default_factory=Counts)
    replicas: defaultdict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))

    def covering(self, replica: str | None) -> list[Counts]:
        return [self.total] if replica is None else [self.total, self.replicas[replica]]

    def record(self, replicas: set[str]) -> dict[str, Any]:
        names = sorted(replicas | self.replicas.keys(), key=lambda name: (len(name), name))
        by_replica = {name: self.replicas[name].record() for name in names}
        return {**self.total.record(), "replicas": by_replica}


class RunWriter:
    """Gathers the step in progress, which a thread saves as it grows, and appends it at its end."""

    def __init__(self, folder: Path, config_yaml: str, *, resume: bool = False) -> None:
        self.folder = folder
        self.replicas: set[str] = set()
        """Those that a step's record lists even if they served nothing."""
        self.stopped: str | None = None
        """Why nothing more can be recorded."""
        try:
            with ExitStack() as files:
                folder.mkdir(parents=True, exist_ok=True)
                self._steps = files.enter_context(open(folder / records.STEPS, "ab", buffering=0))
                progress = claim(folder, self._steps, resume=resume)
                self._events = files.enter_context(open(folder / records.EVENTS, "ab", buffering=0))
                for name in (records.ROLLOUTS, records.CHECKPOINTS, records.LOGS):
                    (folder / name).mkdir(exist_ok=True)
                self.config_file = _keep_config(folder, config_yaml, first=progress == Progress())
                if killed := progress.open_step:
                    Parts(folder, killed["step"]).settle()
                    _append(self._steps, killed | {"killed": True})
                (folder / records.OPEN_STEP).unlink(missing_ok=True)
                (folder / records.CALLS).touch()
                self._counter = files.enter_context(open(folder / records.CALLS, "r+b", 0))
                self._files = files.pop_all()
        except OSError as error:
            raise ConfigError(f"run_dir: cannot write to {folder}: {error.strerror}") from None
        self.step = progress.steps + bool(progress.open_step)
        self.last_version = progress.version
        """The last that an earlier start of this run published."""
        self.current_version: Callable[[], int] = lambda: self.last_version
        """Asks the coordinator for the version in service, which each step's record names."""
        self._calls = progress.calls
        self._gathering = threading.Lock()  # of the step's figures, and never held for long
        self._saving = threading.Lock()  # of its files
        self._begin_step()
        self._closing = threading.Event()
        threading.Thread(target=self._keep_saving, name="run writer", daemon=True).start()

    def _begin_step(self) -> None:
        self.step += 1
        self._began, self._busy = time.monotonic(), 0.0
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._metrics: dict[str, float | None] = {}
        self._rows: list[dict[str, Any]] = []
        self._parts = Parts(self.folder, self.step)
        self._changed = False
        self._saved = self._began
        """All that came before this moment is on disk."""

    def restart_clock(self) -> None:
        """The engines' start is no part of the first step."""
        self._began = time.monotonic()

    def log_of(self, process: str) -> Path:
        return records.log_path(self.folder, process)

    def event(self, kind: str, /, **details: Any) -> None:
        """It never raises, so that no change of health is left half made. `check` tells."""
        for name, value in details.items():
            if isinstance(value, str) and name not in ("replica", "pool"):  # as steps name them
                details[name] = masked(value)
        record = {"time": time.time(), "step": self.step, "event": kind, **details}
        with suppress(FleetError), self._writing():
            _append(self._events, record)

    def next_call(self) -> int:
        """It is written before it is used, so that no resumed run draws its seeds again."""
        with self._writing():
            os.pwrite(self._counter.fileno(), b"%d" % (self._calls + 1), 0)
        self._calls += 1
        return self._calls - 1

    def retry(self, replica: str, kind: str, *, tag: str) -> None:
        with self._gathering:
            for counts in self._tallies[tag].covering(replica):
                counts.retried[kind] += 1
            self._changed = True

    def busy(self, seconds: float) -> None:
        self._busy += seconds

    def log(self, metrics: Mapping[str, float]) -> None:
        """A value that was not finite is kept, so that a later one cannot hide it."""
        with self._gathering:
            for name, value in metrics.items():
                if self._metrics.get(name, 0) is not None:
                    self._metrics[name] = records.finite_or_null(value)
            self._changed = True

    def add(self, rollout: Rollout, /, *, tag: str, **origin: int) -> Rollout:
        if time.monotonic() - self._saved > BEHIND_SECONDS:
            self.save()
        self.check()
        row = {"step": self.step, "tag": tag, **origin, **vars(rollout)}
        del row["routed_experts"]  # not stored, and it would pin Ray's object store
        if rollout.error_detail:
            row["error_detail"] = masked(rollout.error_detail)
        with self._gathering:
            for counts in self._tallies[tag].covering(rollout.replica):
                counts.add(rollout)
            self._rows.append(row)
            self._changed = True
        return rollout

    def save(self) -> None:
        """Put the step in progress on disk, as far as it has come."""
        with self._saving, self._writing():
            with self._gathering:
                moment, rows, self._rows = time.monotonic(), self._rows, []
                record = self._changed and self._record({}, published=False)
                self._changed = False
            if record:
                if rows or not (self.folder / records.OPEN_STEP).exists():
                    self._parts.save(rows, record)
                records.replace(self.folder / records.OPEN_STEP, records.json_line(record))
            self._saved = moment

    def end_step(self, seconds: Mapping[str, float], *, published: bool) -> None:
        with self._saving, self._writing():
            record = self._record(seconds, published=published)
            self._parts.end(self._rows, record)  # first, so that a step's record implies its file
            _append(self._steps, record)
            (self.folder / records.OPEN_STEP).unlink(missing_ok=True)
            self._begin_step()

    def close(self) -> None:
        self._closing.set()
        with self._files:
            with self._saving:  # so that nothing is written once the claim has ended
                if self.stopped:
                    return
            if self._tallies or self._metrics:
                self.end_step({}, published=False)
            self.event("run_closed", version=self.current_version())
            self.stopped = "the fleet is closed"

    def check(self) -> None:
        """Raise if nothing more can be recorded. The fleet does no work that it cannot count."""
        if self.stopped:
            raise FleetError(self.stopped)

    def _record(self, seconds: Mapping[str, float], *, published: bool) -> dict[str, Any]:
        tallies = dict(self._tallies)
        train = tallies.pop(records.TRAIN_TAG, Tally())
        return {
            "step": self.step,
            "weight_version": self.current_version(),
            "published": published,
            "calls": self._calls,
            **train.record(self.replicas),
            "tags": {tag: tally.record(self.replicas) for tag, tally in tallies.items()},
            "metrics": dict(self._metrics),
            "time": time.time(),
            "seconds": {"step": time.monotonic() - self._began, "generate": self._busy, **seconds},
        }

    def _keep_saving(self) -> None:
        with suppress(FleetError):  # `check` tells
            while not self._closing.wait(self._saved + SAVE_SECONDS - time.monotonic()):
                self.save()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A failed write is the last, so that a torn line stays at the end of its file."""
        self.check()
        try:
            yield
        except (OSError, ValueError, OverflowError) as error:  # of the disk, or of Arrow
            self.stopped = f"cannot record step {self.step} in {self.folder}: {describe(error)}"
            raise FleetError(self.stopped) from error


def _keep_config(folder: Path, config_yaml: str, *, first: bool) -> str:
    """Its path within the folder."""
    file = folder / records.CONFIG
    if not first:
        (starts := folder / records.STARTS).mkdir(exist_ok=True)
        names = (starts / f"config-{number:04d}.yaml" for number in itertools.count(2))
        file = next(name for name in names if not name.exists())
    records.replace(file, config_yaml.encode())
    return str(file.relative_to(folder))


def _append(file: BinaryIO, record: Mapping[str, Any]) -> None:
    line = records.json_line(record)
    while line:  # a full disk first shows as a short write
        line = line[file.write(line) :]
    os.fsync(file.fileno())
