"""Speak to a running fleet through its run directory.

That needs no port and no token, and whoever may write to the directory may resize the fleet.
"""

import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fleet.errors import ConfigError, FleetError
from fleet.runs import claim, records

POLL_SECONDS = 0.5
PICK_UP_SECONDS = 60


class Order(NamedTuple):
    id: str
    replicas: int
    pool: str | None


def write_status(folder: Path, status: dict[str, Any]) -> None:
    _write(folder / records.STATUS, status)


def take_orders(folder: Path) -> Iterator[Order]:
    """An order is all in its file's name, so it can never be seen half written."""
    for file in sorted((folder / records.ORDERS).glob("*.*.*.order")):
        file.unlink()
        id, count, pool = file.stem.split(".", 2)
        yield Order(id, int(count) if count.isdecimal() else -1, pool or None)


def answer(folder: Path, order: Order, reply: dict[str, Any]) -> None:
    _write(folder / records.ORDERS / f"{order.id}.json", reply)


def read_status(folder: Path) -> dict[str, Any]:
    _require_running(folder)
    try:
        return dict(json.loads((folder / records.STATUS).read_bytes()))
    except FileNotFoundError:
        raise FleetError(f"the fleet of {folder} is only just starting") from None


def order_scale(folder: Path, replicas: int, pool: str | None) -> dict[str, Any]:
    """The status afterwards. The coordinator's own deadlines bound the wait for it."""
    _require_running(folder)
    orders, id = folder / records.ORDERS, secrets.token_hex(8)
    order, reply = orders / f"{id}.{replicas}.{pool or ''}.order", orders / f"{id}.json"
    deadline = time.monotonic() + PICK_UP_SECONDS
    try:
        orders.mkdir(exist_ok=True)
        order.touch()
    except OSError as error:
        raise FleetError(f"cannot write to {orders}: {error.strerror}") from None
    try:
        while not reply.exists():
            _require_running(folder)
            if time.monotonic() > deadline and order.exists():
                raise FleetError(f"the coordinator did not respond within {PICK_UP_SECONDS} s")
            time.sleep(POLL_SECONDS)
    finally:
        order.unlink(missing_ok=True)
    result = dict(json.loads(reply.read_bytes()))
    reply.unlink()
    if "error" in result:
        raise (ConfigError if result["usage"] else FleetError)(result["error"])
    return result


def _require_running(folder: Path) -> None:
    if not os.path.isfile(folder / records.STEPS):
        raise ConfigError(f"{folder} is not a run directory")
    if not claim.is_claimed(folder):
        raise FleetError(f"no fleet is running in {folder}")


def _write(file: Path, content: dict[str, Any]) -> None:
    partial = file.with_name(f".{file.name}")
    partial.write_bytes(records.json_line(content))
    partial.rename(file)
