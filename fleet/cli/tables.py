"""What `fleet status`, `fleet scale` and `fleet drill` print."""

from collections.abc import Iterable, Mapping
from typing import Any

from rich.console import Console
from rich.table import Table


def print_status(status: Mapping[str, Any]) -> None:
    print(f"Step {status['step']}, version {status['version']}")
    columns = ("name", "state", "version", "restarts", "node", "pid", "reason")
    rows = ([replica[column] for column in columns] for replica in status["replicas"])
    _print_table(("Replica", "State", "Version", "Restarts", "Node", "PID", "Reason"), rows)


def print_verdicts(verdicts: Iterable[tuple[str, str, bool, str]]) -> None:
    rows = ((pool, check, "pass" if ok else "FAIL", detail) for pool, check, ok, detail in verdicts)
    _print_table(("Pool", "Check", "Verdict", "Detail"), rows)


def _print_table(heads: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*heads, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a row stays on one line, for grep
    console.print(table)
