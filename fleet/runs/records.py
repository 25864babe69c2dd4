"""The run directory's format, and reading it. docs/run-directory.md describes it for users."""

import json
import math
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

FORMAT = 1

CONFIG = "config.yaml"
STARTS = "starts"
STEPS = "steps.jsonl"
OPEN_STEP = "open-step.json"
CALLS = "calls"
EVENTS = "events.jsonl"
ROLLOUTS = "rollouts"
CHECKPOINTS = "checkpoints"
LOGS = "logs"
STATUS = "status.json"
SCALE_REQUESTS = "orders"
OUTBOX = "outbox"
TOKENIZER = "tokenizer.json"

STORED_BYTES_PER_TOKEN = 8  # its id, its logprob and its text, compressed

TRAIN_TAG = "train"
EVAL_TAG = "eval"

ROLLOUT_SCHEMA = pa.schema(
    {
        "step": pa.int64(),
        "tag": pa.string(),
        "call": pa.int64(),
        "prompt_index": pa.int32(),
        "sample_index": pa.int32(),
        "seed": pa.int64(),
        "prompt_ids": pa.list_(pa.int32()),
        "token_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "text": pa.string(),
        "finish_reason": pa.string(),
        "weight_versions": pa.list_(pa.int32()),
        "replica": pa.string(),
        "error": pa.string(),
        "error_detail": pa.string(),
    },
    metadata={"format": str(FORMAT)},
)


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def run_folder(run_dir: str | None) -> Path:
    """Ray deletes a job's uploaded working directory, so a relative path never starts from one."""
    default = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    base = Path.home() if "working_dir_files" in Path.cwd().parts else Path.cwd()
    return base / os.path.expanduser(run_dir or default)


def log_path(folder: Path, process: str) -> Path:
    return folder / LOGS / f"{process}.log"


def json_line(record: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **record}, allow_nan=False).encode() + b"\n"


def replace(file: Path, content: bytes, *, durable: bool = True) -> None:
    """Neither a kill nor a full disk leaves it half written. An fsync makes it `durable`."""
    with open(partial := file.with_name(f".{file.name}"), "wb") as stream:
        stream.write(content)
        stream.flush()
        if durable:
            os.fsync(stream.fileno())
    partial.rename(file)


def finite_or_null(value: float) -> float | None:
    """Strict JSON has no NaN, and any number in its place would be made up."""
    return value if math.isfinite(value) else None


def read_steps(folder: Path) -> list[dict[str, Any]]:
    return _read_lines(folder / STEPS)


def read_events(folder: Path) -> list[dict[str, Any]]:
    return _read_lines(folder / EVENTS)


def _read_lines(file: Path) -> list[dict[str, Any]]:
    *whole, _torn = file.read_bytes().split(b"\n")
    return [json.loads(line) for line in whole]
