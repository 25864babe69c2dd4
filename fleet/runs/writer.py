"""The one writer of a run directory."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from fleet.errors import ConfigError, FleetError, describe
from fleet.rollout import Rollout
from fleet.runs import records
from fleet.runs.claim import claim

ROW_GROUP = 4096


class RunWriter:
    """Gathers the step in progress, and appends it to the directory when it ends."""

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
                progress = claim(folder, self._steps, config_yaml, resume=resume)
                self._events = files.enter_context(open(folder / records.EVENTS, "ab", buffering=0))
                partial = folder / f".{records.CONFIG}"  # a full disk must not cost the old one
                partial.write_text(config_yaml, encoding="utf-8")
                partial.rename(folder / records.CONFIG)
                for name in (records.ROLLOUTS, records.CHECKPOINTS, records.LOGS):
                    (folder / name).mkdir(exist_ok=True)
                self._files = files.pop_all()
        except OSError as error:
            raise ConfigError(f"run_dir: cannot write to {folder}: {error.strerror}") from None
        self.step, self.last_version, self._calls = progress
        self._begin_step()

    def _begin_step(self) -> None:
        self.step += 1
        self._began, self._busy = time.monotonic(), 0.0
        self._tallies: defaultdict[str, records.Tally] = defaultdict(records.Tally)
        self._metrics: dict[str, float | None] = {}
        self._rows: list[dict[str, Any]] = []
        self._table: pq.ParquetWriter | None = None

    def restart_clock(self) -> None:
        """The engines' start is no part of the first step."""
        self._began = time.monotonic()

    def log_of(self, process: str) -> Path:
        return records.log_path(self.folder, process)

    def event(self, kind: str, /, **details: Any) -> None:
        """It never raises, so that no change of health is left half made. `check` tells."""
        with suppress(FleetError), self._writing():
            _append(
                self._events, {"time": time.time(), "step": self.step, "event": kind, **details}
            )

    def next_call(self) -> int:
        self._calls += 1
        return self._calls - 1

    def retry(self, replica: str, kind: str, *, tag: str) -> None:
        self._tallies[tag].retry(replica, kind)

    def busy(self, seconds: float) -> None:
        self._busy += seconds

    def log(self, metrics: Mapping[str, float]) -> None:
        self._metrics |= {name: records.finite_or_null(value) for name, value in metrics.items()}

    def add(self, rollout: Rollout, *, tag: str, **origin: int) -> Rollout:
        with self._writing():
            self._tallies[tag].add(rollout)
            self._rows.append({"step": self.step, "tag": tag, **origin, **vars(rollout)})
            del self._rows[-1]["routed_experts"]  # not stored, and it would pin Ray's object store
            if len(self._rows) >= ROW_GROUP:
                self._write_rows()
        return rollout

    def end_step(
        self, weight_version: int, seconds: Mapping[str, float], *, published: bool
    ) -> None:
        train = self._tallies.pop(records.TRAIN_TAG, records.Tally())
        record = {
            "step": self.step,
            "weight_version": weight_version,
            "published": published,
            "calls": self._calls,
            **train.record(self.replicas),
            "tags": {tag: tally.record(self.replicas) for tag, tally in self._tallies.items()},
            "metrics": self._metrics,
            "time": time.time(),
            "seconds": {"step": time.monotonic() - self._began, "generate": self._busy, **seconds},
        }
        with self._writing():
            # The rollouts go first, so that a step's record implies its file.
            self._write_rows().close()
            self._partial.rename(self._partial.with_name(f"{records.step_name(self.step)}.parquet"))
            _append(self._steps, record)
        self._begin_step()

    def close(self, weight_version: int) -> None:
        with self._files:
            if self.stopped:
                return
            if self._tallies or self._metrics:
                self.end_step(weight_version, {}, published=False)
            self.event("run_closed", version=weight_version)
            self.stopped = "the fleet is closed"

    def check(self) -> None:
        """Raise if nothing more can be recorded. The fleet does no work that it cannot count."""
        if self.stopped:
            raise FleetError(self.stopped)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A failed write is the last, so that a torn line stays at the end of its file."""
        self.check()
        try:
            yield
        except OSError as error:
            self.stopped = f"cannot record step {self.step} in {self.folder}: {describe(error)}"
            raise FleetError(self.stopped) from error

    @property
    def _partial(self) -> Path:
        """Hidden, so that Parquet readers skip it."""
        return self.folder / records.ROLLOUTS / ".partial"

    def _write_rows(self) -> pq.ParquetWriter:
        if self._table is None:
            self._table = pq.ParquetWriter(
                self._partial, records.ROLLOUT_SCHEMA, compression="zstd"
            )
        self._table.write_table(pa.Table.from_pylist(self._rows, records.ROLLOUT_SCHEMA))
        self._rows.clear()
        return self._table


def _append(file: BinaryIO, record: Mapping[str, Any]) -> None:
    line = records.json_line(record)
    while line:  # a full disk first shows as a short write
        line = line[file.write(line) :]
    os.fsync(file.fileno())
