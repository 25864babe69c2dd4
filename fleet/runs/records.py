"""The run directory's format. docs/run-directory.md describes it for users."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from fleet.types import ErrorKind, Rollout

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
ORDERS = "orders"
OUTBOX = "outbox"
TOKENIZER = "tokenizer.json"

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


def log_path(folder: Path, process: str) -> Path:
    return folder / LOGS / f"{process}.log"


def json_line(record: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **record}, allow_nan=False).encode() + b"\n"


def replace(file: Path, content: bytes) -> None:
    """Neither a kill nor a full disk leaves it half written."""
    with open(partial := file.with_name(f".{file.name}"), "wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    partial.rename(file)


def finite_or_null(value: float) -> float | None:
    """Strict JSON has no NaN, and any number in its place would be made up."""
    return value if math.isfinite(value) else None


@dataclass
class Counts:
    rollouts: int = 0
    tokens: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    retried: Counter[str] = field(default_factory=Counter)

    def add(self, rollout: Rollout) -> None:
        self.rollouts += 1
        self.tokens += len(rollout.token_ids)
        if rollout.error:
            self.errors[rollout.error.value] += 1

    def record(self) -> dict[str, Any]:
        return {
            "rollouts": self.rollouts,
            "tokens": self.tokens,
            "non_finite": self.errors[ErrorKind.NON_FINITE],
            "errors": dict(self.errors),
            "retried": dict(self.retried),
        }


@dataclass
class Tally:
    """One step's counts for one tag, in all and by replica."""

    total: Counts = field(default_factory=Counts)
    replicas: defaultdict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))

    def add(self, rollout: Rollout) -> None:
        self.total.add(rollout)
        if rollout.replica is not None:
            self.replicas[rollout.replica].add(rollout)

    def retry(self, replica: str, kind: str) -> None:
        for counts in (self.total, self.replicas[replica]):
            counts.retried[kind] += 1

    def record(self, replicas: set[str]) -> dict[str, Any]:
        names = sorted(replicas | self.replicas.keys(), key=lambda name: (len(name), name))
        by_replica = {name: self.replicas[name].record() for name in names}
        return {**self.total.record(), "replicas": by_replica}
