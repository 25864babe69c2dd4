"""A page of one step's rollouts, failed ones first."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from fleet.dashboard.run import Run
from fleet.errors import FleetError, describe
from fleet.runs import records
from fleet.runs.parts import Parts

PAGE = 25
TOKENS_SHOWN = 2048
"""A prompt shows its last tokens, and a completion those around its first non-finite one."""


def read_page(run: Run, step: int, page: int) -> dict[str, Any] | None:
    """Only the files that hold the page are read in full."""
    files = filter(None, (run.file(str(file)) for file in Parts(run.folder, step).files()))
    counts = {file: _count(file, file.stat().st_mtime_ns) for file in files}
    if not counts:
        return None
    rows: list[dict[str, Any]] = []
    skip = (page - 1) * PAGE
    for sound in (False, True):
        for file, (failed, total) in counts.items():
            size = total - failed if sound else failed
            if skip < size and len(rows) < PAGE:
                rows += _read(file, sound, slice(skip, skip + PAGE - len(rows)))
            skip = max(0, skip - size)
    failed, total = map(sum, zip(*counts.values(), strict=True))
    place = {"step": step, "page": page, "pages": max(1, math.ceil(total / PAGE))}
    shown = [_shown(row, _tokenizer_of(run, row)) for row in rows]
    return place | {"total": total, "failed": failed, "rollouts": shown}


@lru_cache(maxsize=1 << 18)
def _count(file: Path, _modified: int) -> tuple[int, int]:
    """How many of a file's rollouts failed, and how many it holds."""
    with _opened(file) as parquet:
        errors = parquet.read(["error"])["error"]
    return len(errors) - errors.null_count, len(errors)


def _read(file: Path, sound: bool, places: slice) -> list[dict[str, Any]]:
    with _opened(file) as parquet:
        keys = parquet.read(["error", "call", "prompt_index", "sample_index"])
        order = np.lexsort([column.to_numpy() for column in keys.columns[:0:-1]])
        wanted = order[keys["error"].is_null().to_numpy()[order] == sound][places].tolist()
        rows = dict(_rows(parquet, wanted))
    return [rows[index] for index in wanted]


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(file) as parquet:
            yield parquet
    except (pa.ArrowException, OSError, KeyError) as error:
        raise FleetError(f"cannot read {file.name}: {describe(error)}") from error


def _rows(parquet: pq.ParquetFile, wanted: list[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Only the row groups that hold the wanted rows are read."""
    start = 0
    for group in range(parquet.num_row_groups):
        end = start + parquet.metadata.row_group(group).num_rows
        if here := [index for index in wanted if start <= index < end]:
            table = parquet.read_row_group(group).take([index - start for index in here])
            yield from zip(here, table.to_pylist(), strict=True)
        start = end


def _shown(row: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, False)) if tokenizer else " ".join(map(str, ids)) + " "

    ids, logprobs, prompt = row["token_ids"], row["logprobs"], row["prompt_ids"]
    bad = next((i for i, value in enumerate(logprobs) if not math.isfinite(value)), None)
    first = max(0, (bad or 0) - TOKENS_SHOWN // 2)
    end = min(len(ids), first + TOKENS_SHOWN)
    kept = ["tag", "prompt_index", "sample_index", "replica"]
    kept += ["error", "error_detail", "finish_reason"]
    shown = {name: row[name] for name in kept} | {
        "prompt": "…" * (len(prompt) > TOKENS_SHOWN) + decode(prompt[-TOKENS_SHOWN:]),
        "tokens": len(ids),
        "versions": sorted(set(row["weight_versions"])),
        "text": row["text"][: 16 * TOKENS_SHOWN],
        "first_non_finite": None,
    }
    if bad is not None:
        shown["first_non_finite"] = {
            "index": bad,
            "id": ids[bad],
            "logprob": str(logprobs[bad]),
            "before": "…" * bool(first) + decode(ids[first:bad]),
            "token": decode(ids[bad : bad + 1]),
            "after": decode(ids[bad + 1 : end]) + "…" * (end < len(ids)),
        }
    return shown


def _tokenizer_of(run: Run, row: dict[str, Any]) -> Any:
    """A frozen pool has its own. It is also the tag of a row that reached no replica."""
    pool = row["replica"].rpartition("-")[0] if row["replica"] else row["tag"]
    file = run.file(records.tokenizer_name(pool)) or run.file(records.TOKENIZER)
    return file and _tokenizer(file, file.stat().st_mtime)


@lru_cache(maxsize=8)
def _tokenizer(file: Path, _modified: float) -> Any:
    try:
        return Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise FleetError(f"cannot read {file.name}: {describe(error)}") from error
