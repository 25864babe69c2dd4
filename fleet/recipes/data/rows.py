"""A dataset's rows, one after another, from files, a folder or the hub."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fleet.config.data_files import FORMATS, matches, names_files, names_in
from fleet.errors import ConfigError, describe
from fleet.recipes.data.text import Rows, read_csv, read_json, read_jsonl

BATCH_ROWS, BATCH_BYTES = 1024, 32 << 20
SAVED_TO_DISK = ("state.json", "dataset_dict.json")


def read_rows(
    source: str | list[str], options: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, Any], Path]]:
    """Each row's place, the row, and the folder that its paths start from.

    Each file is read by itself, so their columns and types may differ.
    """
    if isinstance(source, str) and not names_files(source):
        name = f"{source} ({options['split']})" if "split" in options else source
        rows = _decoded(name, _hub_batches(source, {"split": "train", **options}))
        parts = [(rows, Path(source if os.path.isdir(os.path.expanduser(source)) else "."))]
    else:
        files = [(_reader(path), path) for name in names_in(source) for path in _files(name)]
        parts = [(read(path), path.parent) for read, path in files]
    for rows, folder in parts:
        folder = folder.expanduser().absolute()
        yield from ((place, row, folder) for place, row in rows)


def _files(name: str) -> list[Path]:
    if not (files := matches(name)):
        hint = ". In a list, name a folder's files with a pattern" * os.path.isdir(name)
        raise ConfigError(f"{name}: no such file in {Path.cwd()}{hint}")
    return files


def _reader(path: Path) -> Callable[[Path], Rows]:
    if not (name := path.name.lower()).endswith(FORMATS):
        raise ConfigError(f"{path}: a dataset's file name ends in one of {', '.join(FORMATS)}")
    return READERS[name.removesuffix(".gz").rpartition(".")[2]]


def _parquet_batches(path: Path) -> Iterator[pa.Table]:
    """`load_dataset` would keep a copy of each version of the file in its cache."""
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        nbytes = sum(group.total_byte_size for group in groups)
        for batch in file.iter_batches(_batch_rows(file.metadata.num_rows, nbytes)):
            yield pa.Table.from_batches([batch])


def _hub_batches(name: str, options: dict[str, Any]) -> Iterator[pa.Table]:
    import datasets  # slow to import

    datasets.disable_progress_bars()
    with TemporaryDirectory(prefix="fleet-") as scratch:
        # The cache knows a folder's files only by their times, and keeps every version.
        cache = {"cache_dir": scratch} if os.path.isdir(name := os.path.expanduser(name)) else {}
        if any(Path(name, file).exists() for file in SAVED_TO_DISK):
            dataset = datasets.load_from_disk(name)
            if isinstance(dataset, dict) or options["split"] != "train":
                dataset = dataset[options["split"]]
        else:
            dataset = datasets.load_dataset(name, **cache | options)
        for batch in dataset.with_format("arrow").iter(BATCH_ROWS):
            for start in range(0, len(batch), rows := _batch_rows(len(batch), batch.nbytes)):
                yield batch.slice(start, rows)


def _batch_rows(rows: int, nbytes: int) -> int:
    """Fewer if the rows are large, as those with images are."""
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(1, nbytes)))


def _decoded(name: str, batches: Iterator[pa.Table]) -> Rows:
    """Through `datasets`, which stores values whose types vary as JSON."""
    from datasets import Dataset

    decoded = (Dataset(_widened(batch), fingerprint="batch").to_list() for batch in batches)
    try:
        for number, row in enumerate(chain.from_iterable(decoded), 1):
            yield f"{name}, row {number}", row
    except Exception as error:  # of the hub, the disk, the format or the options
        raise ConfigError(f"{name}: cannot load it: {describe(error.__cause__ or error)}") from None


def _widened(batch: pa.Table) -> pa.Table:
    """Each float32 goes through text, or its 0.1 would become 0.10000000149."""
    schema = batch.schema
    for wider in pa.string(), pa.float64():
        batch = batch.cast(pa.schema([_retyped(one, wider) for one in schema], schema.metadata))
    return batch


def _retyped(field: pa.Field, wider: pa.DataType) -> pa.Field:
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct([_retyped(inner, wider) for inner in field.type]))
    return field.with_type(wider) if field.type == pa.float32() else field


READERS: dict[str, Callable[[Path], Rows]] = {
    "parquet": lambda path: _decoded(str(path), _parquet_batches(path)),
    "jsonl": read_jsonl,
    "json": read_json,
    "csv": read_csv,
    "tsv": partial(read_csv, separator="\t"),
}
