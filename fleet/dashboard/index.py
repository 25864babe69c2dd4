"""The runs under a folder, and the JSON that describes them."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from fleet.dashboard.run import Run
from fleet.dashboard.verdict import by_kind, judge
from fleet.errors import ConfigError
from fleet.runs import records

DEPTH = 3  # as in runs/drill/drill-x/reloaded


class RunIndex:
    """Runs are only looked up here by name, so a request cannot name a path outside the root."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise ConfigError(f"{root} is not a folder")
        self._root, self._lock = root.resolve(), threading.Lock()
        self._runs: dict[str, Run] = {}

    @property
    def only(self) -> str | None:
        """The run's name, if the folder is itself one."""
        return self._name(self._root) if (self._root / records.STEPS).exists() else None

    def names(self) -> list[str]:
        with self._lock:
            found = {self._name(folder): folder for folder in _find(self._root, DEPTH)}
            self._runs = {name: self._runs.get(name) or Run(found[name]) for name in sorted(found)}
            return list(self._runs)

    def find(self, name: str) -> Run | None:
        if name not in self._runs:
            self.names()
        return self._runs.get(name)

    def each(self) -> Iterator[tuple[str, Run]]:
        """Each run is up to date, and stays locked until the next is taken."""
        self.names()
        for name, run in self._runs.items():
            with current(run):
                yield name, run

    def listing(self) -> dict[str, Any]:
        return {"runs": [summary(*pair) for pair in self.each()], "time": time.time()}

    def _name(self, folder: Path) -> str:
        name = folder.name if folder == self._root else str(folder.relative_to(self._root))
        return os.fsencode(name).decode(errors="backslashreplace")


@contextmanager
def current(run: Run) -> Iterator[None]:
    with run.lock:
        run.update()
        yield


def summary(name: str, run: Run) -> dict[str, Any]:
    rewards = (row.metrics.get("reward_mean") for row in reversed(run.rows))
    return {
        "name": name,
        "state": run.state,
        "ending": run.ending,
        "failure": run.failure,
        "reported": run.reported,
        "reward": next((one for one in rewards if one is not None), None),
        "verdict": judge(run)._asdict(),
        "step_count": len(run.rows),
        "version": run.version,
        "rollouts": run.totals["all"]["rollouts"],
        "errors": run.totals["errors"].total(),
        "errors_by_kind": by_kind(run.totals["errors"]),
        "tagged_errors": sum(errors.total() for errors in run.tagged.values()),
    }


def detail(
    name: str, run: Run, epoch: str = "", steps: int = 0, incidents: int = 0, quick: bool = False
) -> dict[str, Any]:
    """Leaves out the steps and incidents that the caller has, unless the run was read afresh."""
    if not quick:
        run.count_by_replica()
    known = epoch == run.epoch
    return summary(name, run) | {
        "epoch": run.epoch,
        "replicas": [asdict(replica) for replica in run.replicas.values()],
        "steps": run.rows[steps * known :],
        "open_step": run.open_step,
        "incidents": run.incidents[incidents * known :],
    }


def _find(folder: Path, depth: int) -> Iterator[Path]:
    """Links to folders are not followed."""
    if os.path.exists(folder / records.STEPS):
        yield folder
    elif depth and os.access(folder, os.R_OK | os.X_OK):
        for child in folder.iterdir():
            if child.is_dir() and not child.is_symlink():
                yield from _find(child, depth - 1)
