"""A page of one step's rollouts, failed ones first."""

import math
from collections.abc import Iterator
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

PAGE = 25
TOKENS_SHOWN = 2048
"""Of each prompt, from its end, and of each completion, around its first non-finite token."""


def read_page(run: Run, step: int, page: int) -> dict[str, Any] | None:
    if not (file := run.file(records.ROLLOUTS, f"{records.step_name(step)}.parquet")):
        return None
    try:
        with pq.ParquetFile(file) as parquet:
            keys = parquet.read(["error", "call", "prompt_index", "sample_index"])
            sound = keys["error"].is_null().to_numpy()
            order = np.lexsort([*(column.to_numpy() for column in keys.columns[:0:-1]), sound])
            wanted = order[(page - 1) * PAGE : page * PAGE].tolist()
            rows = dict(_rows(parquet, wanted))
    except (pa.ArrowException, OSError, KeyError) as error:
        raise FleetError(f"cannot read {file.name}: {describe(error)}") from error
    vocabulary = run.file(records.TOKENIZER)
    tokenizer = vocabulary and _tokenizer(vocabulary, vocabulary.stat().st_mtime)
    return {
        "step": step,
        "page": page,
        "pages": max(1, math.ceil(len(order) / PAGE)),
        "total": len(order),
        "failed": int((~sound).sum()),
        "rollouts": [_shown(rows[index], tokenizer) for index in wanted],
    }


def _rows(parquet: pq.ParquetFile, wanted: list[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Only the row groups that hold them are read."""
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
    kept = (
        "tag",
        "prompt_index",
        "sample_index",
        "replica",
        "error",
        "error_detail",
        "finish_reason",
    )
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


@lru_cache(maxsize=2)
def _tokenizer(file: Path, _modified: float) -> Any:
    try:
        return Tokenizer.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise FleetError(f"cannot read {file.name}: {describe(error)}") from error
