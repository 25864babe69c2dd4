"""What was verified in one step: for each version and replica, the checks and the canary's gaps."""

from collections.abc import Iterator
from typing import Any

from fleet.dashboard.records import EventRecord, decode_event
from fleet.dashboard.run import Run
from fleet.runs.records import EVENTS

GAPS = "peer_gap", "trainer_gap"


def read_checks(run: Run, step: int) -> list[dict[str, Any]]:
    """In the order in which they happened."""
    return [row for event in _events(run, step) for row in _rows(event)]


def _events(run: Run, step: int) -> Iterator[EventRecord]:
    if file := run.file(EVENTS):
        with open(file, "rb") as stream:
            for offset in run.checked.get(step, ()):
                stream.seek(offset)
                yield decode_event(stream.readline())


def _rows(event: EventRecord) -> Iterator[dict[str, Any]]:
    """0.1.0 recorded neither the names of the checks nor their limits."""
    if event.event == "check_failed":
        failure = {"failed": event.check, "detail": event.detail}
        yield {"version": event.version, "replica": event.replica, **failure}
    for name, figures in event.figures().items():
        limits = dict(event.limits.get(name.rpartition("-")[0], {}))
        if figures.trainer_gap_limit:
            limits["trainer_gap"] = figures.trainer_gap_limit
        passed = event.checks and [*event.checks, *figures.checks]
        gaps = {kind: [getattr(figures, kind), limits.get(kind)] for kind in GAPS}
        yield {"version": event.version, "replica": name, "passed": passed, **gaps}
