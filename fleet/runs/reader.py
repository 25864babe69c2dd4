"""Read a run directory, live or finished."""

import json
from pathlib import Path
from typing import Any

from fleet.runs import records


def read_steps(folder: Path) -> list[dict[str, Any]]:
    return _read_lines(folder / records.STEPS)


def read_events(folder: Path) -> list[dict[str, Any]]:
    return _read_lines(folder / records.EVENTS)


def _read_lines(file: Path) -> list[dict[str, Any]]:
    *whole, _torn = file.read_bytes().split(b"\n")
    return [json.loads(line) for line in whole]
