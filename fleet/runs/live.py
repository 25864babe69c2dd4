"""Both sides of `fleet status` and `fleet scale`, which reach a fleet through its run directory.

That needs no port and no token, and whoever may write to the directory may resize the fleet.
"""

import asyncio
import json
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from fleet.errors import ConfigError, FleetError
from fleet.runs import claim, records
from fleet.types import Status

POLL_SECONDS = 0.5
PICK_UP_SECONDS = 60
STATUS_EVERY_SECONDS = 5  # even if nothing changed, so that a dashboard knows the run is alive

logger = logging.getLogger(__name__)


class ScaleRequest(NamedTuple):
    """All of it is in the name of an empty file, so it can never be seen half written."""

    id: str
    replicas: int
    pool: str | None


def read_status(folder: Path) -> dict[str, Any]:
    _require_running(folder)
    try:
        return dict(json.loads((folder / records.STATUS).read_bytes()))
    except FileNotFoundError:
        raise FleetError(f"the fleet of {folder} is only just starting") from None


def request_scale(folder: Path, replicas: int, pool: str | None) -> dict[str, Any]:
    """Returns the status afterwards. The coordinator's own deadlines bound the wait for it."""
    _require_running(folder)
    requests, id = folder / records.SCALE_REQUESTS, secrets.token_hex(8)
    request, reply = requests / f"{id}.{replicas}.{pool or ''}.order", requests / f"{id}.json"
    deadline = time.monotonic() + PICK_UP_SECONDS
    try:
        requests.mkdir(exist_ok=True)
        request.touch()
    except OSError as error:
        raise FleetError(f"cannot write to {requests}: {error.strerror}") from None
    try:
        while not reply.exists():
            _require_running(folder)
            if time.monotonic() > deadline and request.exists():
                raise FleetError(f"the coordinator did not respond within {PICK_UP_SECONDS} s")
            time.sleep(POLL_SECONDS)
    finally:
        request.unlink(missing_ok=True)
    result = dict(json.loads(reply.read_bytes()))
    reply.unlink()
    if "error" in result:
        raise (ConfigError if result["usage"] else FleetError)(result["error"])
    return result


async def serve(
    folder: Path, status: Callable[[], Status], on_request: Callable[[ScaleRequest], None]
) -> None:
    """In the coordinator: keep the status file up to date, and pick up requests to scale."""
    shown, written = None, 0.0
    for unanswered in _take_requests(folder):  # meant for an earlier run
        logger.warning("ignoring %s", unanswered)
    while True:
        try:
            if (now := status()) != shown or time.time() > written + STATUS_EVERY_SECONDS:
                shown, written = now, time.time()
                await asyncio.to_thread(_write, folder / records.STATUS, now, time=written)
            for request in await asyncio.to_thread(list, _take_requests(folder)):
                on_request(request)
        except OSError as error:  # the run's own records decide whether it can go on
            logger.warning("cannot keep %s up to date: %s", folder, error)
        await asyncio.sleep(POLL_SECONDS)


async def answer(
    folder: Path, request: ScaleRequest, scale: Callable[[int, str | None], Awaitable[Status]]
) -> None:
    try:
        try:
            status, failure = await scale(request.replicas, request.pool), {}
        except (FleetError, ValueError) as error:
            status, failure = None, {"error": str(error), "usage": type(error) is ValueError}
        file = folder / records.SCALE_REQUESTS / f"{request.id}.json"
        await asyncio.to_thread(_write, file, status, **failure)
    except OSError as error:
        logger.warning("cannot answer %s: %s", request, error)


def _write(file: Path, status: Status | None, **more: Any) -> None:
    records.replace(
        file, records.json_line((asdict(status) if status else {}) | more), durable=False
    )


def _take_requests(folder: Path) -> Iterator[ScaleRequest]:
    for file in sorted((folder / records.SCALE_REQUESTS).glob("*.*.*.order")):
        file.unlink()
        id, count, pool = file.stem.split(".", 2)
        yield ScaleRequest(id, int(count) if count.isdecimal() else -1, pool or None)


def _require_running(folder: Path) -> None:
    if not os.path.isfile(folder / records.STEPS):
        raise ConfigError(f"{folder} is not a run directory")
    if not claim.is_claimed(folder):
        raise FleetError(f"no fleet is running in {folder}")
