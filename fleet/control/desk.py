"""The coordinator's side of `fleet status` and `fleet scale`."""

import asyncio
import logging
import time
from dataclasses import asdict
from pathlib import Path

from fleet.control.coordinator import Coordinator
from fleet.errors import FleetError
from fleet.runs import live

BEAT_SECONDS = 5  # by which a dashboard knows that the run is alive

logger = logging.getLogger(__name__)


async def attend(coordinator: Coordinator, folder: Path) -> None:
    shown, written = None, 0.0
    for unanswered in live.take_orders(folder):  # meant for an earlier run
        logger.warning("ignoring %s", unanswered)
    while True:
        try:
            if (status := coordinator.status()) != shown or time.time() > written + BEAT_SECONDS:
                shown, written = status, time.time()
                live.write_status(folder, asdict(status) | {"time": written})
            for order in live.take_orders(folder):
                coordinator.spawn(_carry_out(coordinator, folder, order))
        except OSError as error:  # the run's own records decide whether it can go on
            logger.warning("cannot keep %s up to date: %s", folder, error)
        await asyncio.sleep(live.POLL_SECONDS)


async def _carry_out(coordinator: Coordinator, folder: Path, order: live.Order) -> None:
    try:
        try:
            status = await coordinator.scale(order.replicas, order.pool)
        except (FleetError, ValueError) as error:
            live.answer(folder, order, {"error": str(error), "usage": type(error) is ValueError})
        else:
            live.answer(folder, order, asdict(status))
    except OSError as error:
        logger.warning("cannot answer %s: %s", order, error)
