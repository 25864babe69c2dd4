"""One step's Parquet files. Whenever the job is killed, they hold each saved rollout once.

A Parquet file cannot be appended to, so each save replaces the step's latest part, until that is
full. The first part has the step's own name, and most steps need no other. A larger step is also
gathered in one hidden file, which takes the place of its parts when it ends.
"""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from xxhash import xxh3_128_hexdigest

from fleet.packed import WIDTH, Packed
from fleet.runs import records

PART_BYTES = 16 << 20
WHOLE_BYTES = 64 << 20  # a larger step stays in parts, so that no more than this is encoded twice
ROWS_AT_ONCE = 64  # converting them holds the interpreter's lock, which the coordinator needs
RECORD = b"fleet.step"

Row = tuple[Mapping[str, Any], Packed]
"""Where a rollout came from, and the rollout."""


def step_files(folder: Path, step: int) -> list[Path]:
    """In the order in which they were written."""
    file = folder / records.ROLLOUTS / f"{records.step_name(step)}.parquet"
    first = [file] if file.is_file() else sorted(file.glob("*.parquet"))
    return first + sorted(file.with_suffix(".parts").glob("*.parquet"))


class Parts:
    def __init__(self, folder: Path, step: int) -> None:
        rollouts, name = folder / records.ROLLOUTS, records.step_name(step)
        self._folder, self._step = folder, step
        self._file, self._others = rollouts / f"{name}.parquet", rollouts / f"{name}.parts"
        # Parquet readers skip hidden files.
        self._partial, self._whole = rollouts / ".partial", rollouts / ".whole"
        self._replaced = rollouts / ".replaced"
        self._latest = records.ROLLOUT_SCHEMA.empty_table()
        self._full = self._full_bytes = 0
        self._gathering: pq.ParquetWriter | None = None

    def save(self, rows: Sequence[Row], record: Mapping[str, Any]) -> None:
        """The step's record goes in the footer, so that the rows are never without their counts."""
        self._take(rows)
        self._write_latest(record)
        if self._latest.nbytes < PART_BYTES:
            return
        self._full, self._full_bytes = self._full + 1, self._full_bytes + self._latest.nbytes
        if self._full == 1 and self._full_bytes <= WHOLE_BYTES:
            self._gathering = _open(self._whole)
        if self._gathering and self._full_bytes <= WHOLE_BYTES:
            self._gathering.write_table(self._latest)
            _sync(self._whole)  # a part at a time, or the publish would wait for them all
        elif self._gathering:
            self._gathering.close()
            self._gathering = None
            self._whole.unlink()
        self._latest = records.ROLLOUT_SCHEMA.empty_table()

    def end(self, rows: Sequence[Row], record: Mapping[str, Any]) -> None:
        self._take(rows)
        if self._gathering:
            _finish(self._gathering, self._latest, record)
            _sync(self._whole)
            if self._others.exists():
                self._others.rename(self._replaced)
            self._whole.rename(self._file)
        else:
            self._write_latest(record)
        if self._full:
            self.settle()

    def settle(self) -> None:
        """Put all the rows under the step's name: a file, or else a folder of its parts."""
        if self._replaced.exists():
            with suppress(FileNotFoundError):  # it is there only if `end` was interrupted
                self._whole.rename(self._file)
            shutil.rmtree(self._replaced)
        self._whole.unlink(missing_ok=True)
        if self._others.exists():
            with suppress(FileNotFoundError):  # an interrupted attempt has moved it
                self._file.rename(self._others / _part_name(0))
            self._others.rename(self._file)

    def record(self) -> dict[str, Any] | None:
        """As of the last rows that were saved."""
        is_merging = self._replaced.exists() and self._whole.exists()
        files = [self._whole] if is_merging else step_files(self._folder, self._step)
        footer = pq.read_metadata(files[-1]).metadata if files else {}
        return json.loads(footer[RECORD]) if RECORD in footer else None

    def _take(self, rows: Sequence[Row]) -> None:
        starts = range(0, len(rows), ROWS_AT_ONCE)
        # A prompt's samples share its images, which are too large to hash for each.
        images = {id(image): image for _, rollout in rows for image in rollout.images}
        names = {key: _keep_image(self._folder, image) for key, image in images.items()}
        tables = (_table(rows[start : start + ROWS_AT_ONCE], names) for start in starts)
        self._latest = pa.concat_tables([self._latest, *tables])

    def _write_latest(self, record: Mapping[str, Any]) -> None:
        _finish(_open(self._partial), self._latest, record)
        _sync(self._partial)
        if self._full:
            self._others.mkdir(exist_ok=True)
        self._partial.rename(self._others / _part_name(self._full) if self._full else self._file)


def _keep_image(folder: Path, image: bytes) -> str:
    """Once for the whole run, under the hash of its contents, which it returns."""
    if not (file := records.image_path(folder, xxh3_128_hexdigest(image))).exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        records.replace(file, image, durable=False)
    return file.name


def _table(rows: Sequence[Row], image_names: Mapping[int, str]) -> pa.Table:
    origins, rollouts = zip(*rows, strict=True)
    columns: dict[str, Any] = dict(zip(Packed._fields, zip(*rollouts, strict=True), strict=True))
    columns["images"] = [[image_names[id(image)] for image in own] for own in columns["images"]]
    columns["prompt_hash"] = [*map(records.prompt_hash, columns["prompt_ids"], columns["images"])]
    columns["length"] = [rollout.tokens for rollout in rollouts]
    for name, dtype in ("prompt_ids", np.int32), ("token_ids", np.int32), ("logprobs", np.float32):
        sizes = [len(data) // WIDTH for data in columns[name]]
        columns[name] = _lists(np.frombuffer(b"".join(columns[name]), dtype), sizes)
    spans = columns["weight_versions"]
    versions, counts = np.array([s for some in spans for s in some], np.int32).reshape(-1, 2).T
    sizes = [sum(count for _, count in some) for some in spans]
    columns["weight_versions"] = _lists(versions.repeat(counts), sizes)
    for name in set(records.ROLLOUT_SCHEMA.names) - columns.keys():
        columns[name] = [origin.get(name) for origin in origins]
    return pa.Table.from_pydict(columns, records.ROLLOUT_SCHEMA)


def _lists(values: Any, sizes: list[int]) -> pa.ListArray:
    return pa.ListArray.from_arrays(np.cumsum([0, *sizes], dtype=np.int32), values)


def _part_name(number: int) -> str:
    return f"part-{number:08d}.parquet"


def _open(file: Path) -> pq.ParquetWriter:
    return pq.ParquetWriter(
        file,
        records.ROLLOUT_SCHEMA,
        compression="zstd",
        use_dictionary=False,  # it takes as long as all the rest, and saves nothing beside zstd
        write_batch_size=1 << 16,  # values, of which one rollout has thousands
    )


def _finish(writer: pq.ParquetWriter, table: pa.Table, record: Mapping[str, Any]) -> None:
    with writer:
        writer.write_table(table)
        writer.add_key_value_metadata({RECORD: records.json_line(record)})


def _sync(file: Path) -> None:
    with open(file, "rb") as written:
        os.fsync(written.fileno())
