"""What `fleet bench` prints and writes."""

import json
import sys
from pathlib import Path

from fleet.bench import suite
from fleet.bench.results import Result
from fleet.errors import ConfigError, FleetError, describe, suggest


def run_benchmarks(names: list[str], file: Path | None) -> None:
    """A miss is a result. A benchmark that cannot run fails the command, after the others."""
    for name in names:
        if name not in suite.BENCHMARKS:
            known = ", ".join(suite.BENCHMARKS)
            raise ConfigError(f"{name} is not one of {known}.{suggest(name, suite.BENCHMARKS)}")
    results: list[Result] = []
    failed = []
    _save(results, file)  # a file that cannot be written must not cost an hour
    for name in names or suite.BENCHMARKS:
        try:
            for result in suite.run(name):
                print(result, flush=True)
                results.append(result)
                _save(results, file)
        except FleetError as error:
            print(f"{name}: {describe(error)}", file=sys.stderr)
            failed.append(name)
    if failed:
        raise FleetError(f"could not run: {', '.join(failed)}")


def _save(results: list[Result], file: Path | None) -> None:
    if file:
        file.write_text(json.dumps([result._asdict() for result in results], indent=2) + "\n")
