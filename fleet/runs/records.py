"""The run directory's format, and reading it. docs/run-directory.md describes it for users."""

import json
import math
import os
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from fleet.errors import masked
from fleet.types import Reward, Rollout

FORMAT = 1

CONFIG = "config.yaml"
STARTS = "starts"
STEPS = "steps.jsonl"
OPEN_STEP = "open-step.json"
CALLS = "calls"
EVENTS = "events.jsonl"
ROLLOUTS = "rollouts"
REWARDS = "rewards"
IMAGES = "images"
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
        "id": pa.string(),
        "label": pa.string(),
        "length": pa.int32(),
        "prompt_hash": pa.string(),
        "images": pa.list_(pa.string()),
    },
    metadata={"format": str(FORMAT)},
)


def tokenizer_name(pool: str) -> str:
    """That of a frozen pool's model."""
    return f"tokenizer-{pool}.json"


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def rollout_id(step: int, call: int, prompt_index: int, sample_index: int) -> str:
    """It begins with the step, so that it says which files hold the rollout and its reward."""
    return f"{step}-{call}-{prompt_index}-{sample_index}"


def rewards_path(folder: Path, step: int) -> Path:
    return folder / REWARDS / f"{step_name(step)}.jsonl"


def prompt_hash(prompt_ids: bytes, images: Sequence[str] = ()) -> str | None:
    """The same for every rollout of one prompt, whichever call or step it came in."""
    return xxh3_64_hexdigest(prompt_ids + "".join(images).encode()) if prompt_ids else None


def image_path(folder: Path, name: str) -> Path:
    return folder / IMAGES / name[:2] / name


def reward_lines(rollouts: Iterable[Rollout], rewards: Iterable[Any]) -> dict[int, bytes]:
    """By the step of their rollouts."""

    def number(value: Any) -> float | None:
        if isinstance(value, str | bytes):
            raise TypeError(f"a reward is a number, not {value!r:.100}")
        return None if value is None else finite_or_null(float(value))

    lines = defaultdict(list)
    for rollout, given in zip(rollouts, rewards, strict=True):
        if not (named := re.fullmatch(r"([0-9]+)(-[0-9]+){3}", getattr(rollout, "id", ""))):
            raise ValueError("rewards are for rollouts that the fleet has returned")
        reward = given if isinstance(given, Reward) else Reward(given)
        value, error = number(reward.value), reward.error
        if value is None and not (reward.value is None or error or rollout.error):
            error = f"the reward was {float(reward.value)}"
        record = {
            "id": rollout.id,
            "reward": value,
            "parts": {masked(str(name)): number(part) for name, part in reward.parts.items()},
            "advantage": number(reward.advantage),
            "reward_error": error and masked(error),
            "earlier_turns": list(map(str, reward.earlier_turns)),
        }
        lines[int(named[1])].append(json_line(record))
    return {step: b"".join(some) for step, some in lines.items()}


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


def read_rewards(folder: Path, step: int) -> dict[str, dict[str, Any]]:
    """Those of a step's rollouts, by id. Of several for one rollout, the last counts."""
    file = rewards_path(folder, step)
    return {record["id"]: record for record in _read_lines(file)} if file.exists() else {}


def _read_lines(file: Path) -> list[dict[str, Any]]:
    *whole, _torn = file.read_bytes().split(b"\n")
    return [json.loads(line) for line in whole]
