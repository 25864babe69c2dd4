"""The benchmarks, by name. Each imports what it needs when it runs."""

from collections.abc import Iterator
from importlib import import_module

from fleet.bench.results import Result

BENCHMARKS = {
    "simulated": ("simulated", "measure"),
    "sender": ("sender", "measure"),
    "smollm2": ("engines", "measure", "smollm2"),
    "granite": ("engines", "measure", "granite"),
    "link-smollm2": ("link", "measure", "smollm2"),
    "link-granite": ("link", "measure", "granite"),
    "deltas": ("training", "bytes_sent"),
    "learning": ("training", "learning_ahead"),
}


def run(name: str) -> Iterator[Result]:
    module, function, *arguments = BENCHMARKS[name]
    yield from getattr(import_module(f"fleet.bench.{module}"), function)(*arguments)
