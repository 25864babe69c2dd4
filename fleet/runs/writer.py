"""The one writer of a run directory."""

import itertools
import logging
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fleet.errors import ConfigError, FleetError, describe, masked
from fleet.packed import Packed
from fleet.runs import records
from fleet.runs.claim import Progress, claim
from fleet.runs.counts import StepCounts
from fleet.runs.parts import PART_BYTES, Parts, Row
from fleet.runs.rewards import RewardFigures
from fleet.runs.trends import Trends, with_cut_off

SAVE_SECONDS = 2.0
BEHIND_SECONDS = 4.0  # rollouts wait for a disk that has fallen so far behind
DISK_SECONDS = 600
SPARE_BYTES = 1 << 30  # of the disk, for counts, failed rollouts and logs

logger = logging.getLogger(__name__)


class RunWriter:
    """Gathers the step in progress, which a thread saves as it grows, and appends it at its end.

    The coordinator's loop must not wait for the disk. So only `flush`, `catch_up`, `end_step`,
    `close` and the methods that save touch it, and the others leave their work to threads.
    """

    def __init__(
        self, folder: Path, config_yaml: str, *, resume: bool = False, spare: int = 0
    ) -> None:
        """`spare` is further room to leave on the disk, as for a checkpoint."""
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
                    _append(self._steps, records.json_line(killed | {"killed": True}))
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
        self.calls = progress.calls
        self._gathering = threading.Lock()  # of the step's figures, and never held for long
        self._saving = threading.RLock()  # of its files
        self._journal = ThreadPoolExecutor(1, "run journal")  # small writes, in order
        self._unwritten: set[Future[None]] = set()
        self._ended: deque[tuple[Parts, list[Row], dict[str, Any]]] = deque()
        self._spare, self._disk_is_low = spare, False
        self._rewards, self._trends = RewardFigures(), Trends()
        for record in filter(None, [*progress.ended, progress.open_step]):
            self._warnings_of(record)
        self._saved = time.monotonic()
        """All that came before this moment is on disk."""
        self._begin_step()
        self._look_at_the_disk()
        self._closing, self._due = False, threading.Event()
        threading.Thread(target=self._keep_saving, name="run writer", daemon=True).start()

    def _begin_step(self) -> None:
        self.step += 1
        self._counts = StepCounts()
        self._metrics: dict[str, float | None] = {}
        self._rewards.begin_step()
        self._rows: list[Row] = []
        self.unstored = self._unsaved_bytes = 0
        self._parts = Parts(self.folder, self.step)
        self._changed = False

    def restart_clock(self) -> None:
        """The engines' start is no part of the first step."""
        self._counts.began = time.monotonic()

    def log_of(self, process: str) -> Path:
        return records.log_path(self.folder, process)

    def event(self, kind: str, /, **details: Any) -> None:
        """It never raises, so that no change of health is left half made. `check` tells."""
        for name, value in details.items():
            if isinstance(value, str) and name not in ("replica", "pool"):  # as steps name them
                details[name] = masked(value)
        record = {"time": time.time(), "step": self.step, "event": kind, **details}
        self._soon(lambda: _append(self._events, records.json_line(record)))

    def next_call(self) -> int:
        self.calls = count = self.calls + 1
        self._soon(lambda: os.pwrite(self._counter.fileno(), b"%d" % count, 0))
        return count - 1

    @property
    def is_flushed(self) -> bool:
        return not self._unwritten

    def flush(self) -> None:
        """Wait until the events so far, and the number of calls, are written."""
        self._drain_journal()
        self.check()

    def retry(self, replica: str, kind: str, *, tag: str) -> None:
        with self._gathering:
            self._counts.retry(replica, kind, tag)
            self._changed = True

    def busy(self, seconds: float, replica: str | None) -> None:
        """A spell in which this replica, or else any, had a request."""
        with self._gathering:
            self._counts.busy[replica] += seconds

    def log(self, metrics: Mapping[str, float]) -> None:
        """A value that was not finite is kept, so that a later one cannot hide it."""
        with self._gathering:
            for name, value in metrics.items():
                if self._metrics.get(name, 0) is not None:
                    self._metrics[name] = records.finite_or_null(value)
            self._changed = True

    def log_rewards(self, lines: Mapping[int, bytes]) -> None:
        if max(lines, default=0) > self.step:
            raise ValueError("rewards are for rollouts of this run")
        for step, some in lines.items():
            file = records.rewards_path(self.folder, step)
            self._soon(partial(_append_rewards, file, some, self.step))
            with self._gathering:
                self._rewards.add(some)
                self._changed = True

    def add(
        self,
        rollout: Packed,
        /,
        *,
        tag: str,
        label: str = "",
        images: tuple[bytes, ...] = (),
        **origin: int,
    ) -> Packed:
        """Returns it with its id. `images` are its prompt's."""
        self.check()
        place = (origin.get(name, 0) for name in ("call", "prompt_index", "sample_index"))
        rollout = rollout._replace(id=records.rollout_id(self.step, *place))
        about = {"tag": tag, "label": masked(label) if label else None, **origin}
        # The first three are not stored, and the experts would pin Ray's object store.
        stored = rollout._replace(
            top_logprobs=b"", prompt_logprobs=b"", routed_experts=None, images=images
        )
        if rollout.error_detail:
            stored = stored._replace(error_detail=masked(rollout.error_detail))
        with self._gathering:
            self._counts.add(rollout, tag)
            self._rewards.add_call(origin.get("call", 0), tag)
            if rollout.error or not self._disk_is_low:
                self._rows.append(({"step": self.step, **about}, stored))
                shown = () if origin.get("sample_index") else images  # the samples share them
                self._unsaved_bytes += stored.nbytes + sum(map(len, shown))
                if self._unsaved_bytes > PART_BYTES:  # or the publish would wait for all of it
                    self._due.set()
            else:
                self.unstored += 1
            self._changed = True
        return rollout

    @property
    def is_behind(self) -> bool:
        return time.monotonic() - self._saved > BEHIND_SECONDS

    def catch_up(self) -> None:
        with self._saving:
            if self.is_behind:  # still
                self.save()

    def save(self) -> None:
        """Put the step in progress on disk, as far as it has come."""
        with self._saving, self._writing():
            with self._gathering:
                moment, rows, self._rows = time.monotonic(), self._rows, []
                record = self._changed and self._record({}, published=False)
                parts, ended, self._changed = self._parts, len(self._ended), False
                self._unsaved_bytes = 0
            self._save_ended(ended)
            if record:
                if rows or not (self.folder / records.OPEN_STEP).exists():
                    parts.save(rows, record)
                records.replace(self.folder / records.OPEN_STEP, records.json_line(record))
            self._look_at_the_disk()
            self._saved = moment

    def next_step(self, seconds: Mapping[str, float], *, published: bool) -> list[str]:
        """Returns the warnings that begin with the step that has now ended."""
        with self._gathering:
            record = self._record(seconds, published=published)
            self._ended.append((self._parts, self._rows, record))
            self._begin_step()
        return self._warnings_of(record)

    def _warnings_of(self, record: Mapping[str, Any]) -> list[str]:
        metrics = with_cut_off(record["metrics"], record.get("cut_off"), record["rollouts"])
        return self._trends.add(record["step"], metrics)

    def save_ended_steps(self) -> None:
        with self._saving, self._writing():
            self._save_ended(len(self._ended))

    def end_step(self, seconds: Mapping[str, float], *, published: bool) -> None:
        self.next_step(seconds, published=published)
        self.save_ended_steps()

    def close(self, *, interrupted: bool = False) -> None:
        self._closing = True
        self._due.set()
        with (
            self._files,
            self._journal,
            self._saving,
        ):  # nothing is written once the claim has ended
            if self.stopped:
                return
            if self._counts.tallies or self._metrics or self._rewards.metrics():
                self.next_step({}, published=False)
            self.save_ended_steps()
            self.event("run_closed", version=self.current_version(), interrupted=interrupted)
            self._drain_journal()
            self.stopped = "the fleet is closed"

    def check(self) -> None:
        """Raise if nothing more can be recorded. The fleet does no work that it cannot count."""
        if self.stopped:
            raise FleetError(self.stopped)

    def _record(self, seconds: Mapping[str, float], *, published: bool) -> dict[str, Any]:
        return {
            "step": self.step,
            "weight_version": self.current_version(),
            "published": published,
            "calls": self.calls,
            **self._counts.record(self.replicas),
            **({"unstored": self.unstored} if self.unstored else {}),
            "metrics": self._rewards.metrics() | self._metrics,
            "time": time.time(),
            **self._counts.times(self.replicas, seconds),
        }

    def _save_ended(self, count: int) -> None:
        if count:
            self.flush()  # the publish that ended a step is on record before the step is
        for _ in range(count):
            parts, rows, record = self._ended[0]
            parts.end(rows, record)  # first, so that a step's record implies its file
            _append(self._steps, records.json_line(record))
            (self.folder / records.OPEN_STEP).unlink(missing_ok=True)
            self._ended.popleft()

    def _look_at_the_disk(self) -> None:
        total, _, free = shutil.disk_usage(self.folder)
        was_low = self._disk_is_low
        # It must rise well above the mark again, or it would cross that at every save.
        mark = min(SPARE_BYTES + self._spare, total // 4) * (1.25 if was_low else 1)
        self._disk_is_low = free < mark
        if self._disk_is_low and not was_low:
            reason = (
                f"{free / 2**30:.2f} GiB are left, so sound rollouts are counted but not stored"
            )
            logger.warning("the disk of %s is nearly full: %s", self.folder, reason)
            self.event("disk_low", reason=reason)
        elif was_low and not self._disk_is_low:
            self.event("disk_freed")

    def _soon(self, write: Callable[[], object]) -> None:
        def work() -> None:
            with suppress(FleetError), self._writing():  # `check` tells
                write()

        if not self.stopped:
            self._unwritten.add(writing := self._journal.submit(work))
            writing.add_done_callback(self._unwritten.remove)

    def _drain_journal(self) -> None:
        if not self.stopped:
            with self._writing():  # a TimeoutError is an OSError
                self._journal.submit(lambda: None).result(DISK_SECONDS)

    def _keep_saving(self) -> None:
        with suppress(FleetError):  # `check` tells
            while True:
                self._due.wait(self._saved + SAVE_SECONDS - time.monotonic())
                self._due.clear()
                if self._closing:
                    return
                self.save()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A failed write is the last, so that a torn line stays at the end of its file."""
        self.check()
        try:
            yield
        except (OSError, ValueError, OverflowError) as error:  # of the disk, or of Arrow
            step = self._ended[0][2]["step"] if self._ended else self.step
            self.stopped = f"cannot record step {step} in {self.folder}: {describe(error)}"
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


def _append_rewards(file: Path, lines: bytes, step: int) -> None:
    lines = lines.replace(b"}\n", b', "logged_in": %d}\n' % step)
    file.parent.mkdir(exist_ok=True)
    with open(file, "a+b", buffering=0) as rewards:
        if (size := rewards.tell()) and os.pread(rewards.fileno(), 1, size - 1) != b"\n":
            rewards.truncate(file.read_bytes().rfind(b"\n") + 1)  # what a kill tore
        _append(rewards, lines)


def _append(file: BinaryIO, lines: bytes) -> None:
    while lines:  # a full disk first shows as a short write
        lines = lines[file.write(lines) :]
    os.fsync(file.fileno())
