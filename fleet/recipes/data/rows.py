"""A dataset's rows, each with the place that a message about it should name."""

import csv
import glob
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fleet.errors import ConfigError, describe

MAX_BYTES = 1 << 31
MAX_COLUMNS = 1000

Rows = Iterator[tuple[str, dict[str, Any]]]


def is_file(source: str) -> bool:
    path = Path(source).expanduser()
    return path.suffix.lower() in READERS or path.is_file()


def read_rows(source: str, options: Mapping[str, Any]) -> Rows:
    if not is_file(source):
        return _hub(source, options)
    path = Path(source).expanduser()
    if not path.is_file():
        raise ConfigError(f"{source}: no such file in {Path.cwd()}")
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise ConfigError(f"{source}: a dataset's file name ends in one of {', '.join(READERS)}")
    _limit(source, path.stat().st_size)
    return reader(path)


# Text is not read through `datasets`, which names no line and guesses types: 007 would become 7.
def _jsonl(path: Path) -> Rows:
    for number, line in enumerate(_text(path).split("\n"), 1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined have several BOMs
            place = f"{path}, line {number}"
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise ConfigError(f"{place}: expected one JSON object per line: {cause}") from None
            if not isinstance(row, dict):
                raise ConfigError(f"{place}: expected one JSON object per line")
            yield place, row


def _csv(path: Path) -> Rows:
    csv.field_size_limit(MAX_BYTES - 1)
    reader = csv.reader(io.StringIO(_text(path)), skipinitialspace=True, strict=True)
    heads: list[str] = []
    place = f"{path}, line 1"
    try:
        for cells in reader:
            if not any(map(str.strip, cells)):
                pass
            elif not heads:
                heads = [cell.strip() for cell in cells]
                if len(heads) > MAX_COLUMNS:
                    raise ConfigError(f"{place}: a CSV file is limited to {MAX_COLUMNS:,} columns")
                if len(heads) == 1 and (other := {";", "\t"}.intersection(heads[0])):
                    raise ConfigError(f"{place}: separate columns by commas, not {min(other)!r}")
                if twice := next((h for h in heads if h and heads.count(h) > 1), None):
                    raise ConfigError(f"{place}: two columns are named {twice!r}")
            elif any(map(str.strip, cells[len(heads) :])):
                raise ConfigError(
                    f"{place}: {len(cells)} values for the columns {heads}. "
                    "Put quotes around a value that holds a comma"
                )
            else:
                yield place, dict.fromkeys(heads, "") | dict(zip(heads, cells, strict=False))
            place = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise ConfigError(
            f"{place}: a quoted value must close, and right before a comma ({error})"
        ) from None


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: not UTF-8 text at byte {error.start}") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if "\0" in text:  # as in UTF-16
        raise ConfigError(f"{path}: not UTF-8 text, since it holds NUL bytes")
    return text


def _parquet(path: Path) -> Rows:
    return _load(str(path), lambda datasets: datasets.Dataset.from_parquet(glob.escape(str(path))))


def _hub(name: str, options: Mapping[str, Any]) -> Rows:
    return _load(
        name, lambda datasets: datasets.load_dataset(name, **{"split": "train", **options})
    )


def _load(name: str, load: Any) -> Rows:
    import datasets  # slow to import

    datasets.disable_progress_bars()
    try:
        _limit(name, (dataset := load(datasets)).data.nbytes)
        for column, kind in [*dataset.features.items()]:
            if kind == datasets.Value("float32"):  # or its 0.1 would become 0.10000000149
                for wider in ("string", "float64"):
                    dataset = dataset.cast_column(column, datasets.Value(wider))
    except ConfigError:
        raise
    except Exception as error:  # of the hub, the disk, the format or the options
        raise ConfigError(f"{name}: cannot load it: {describe(error.__cause__ or error)}") from None
    return ((f"{name}, row {number}", row) for number, row in enumerate(dataset.to_list(), 1))


def _limit(name: str, nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise ConfigError(f"{name}: a dataset is limited to {MAX_BYTES >> 30} GiB")


READERS = {".jsonl": _jsonl, ".csv": _csv, ".parquet": _parquet}
