"""Serves a live run's dashboard from its own process, so that it cannot stop or slow the run."""

import logging
import os
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fleet.config import Dashboard
from fleet.config.environment import LOOPBACK
from fleet.errors import FleetError, describe
from fleet.runs import records
from fleet.server import web

STOP_SECONDS = 70  # for the sinks to send their last steps

logger = logging.getLogger(__name__)


@contextmanager
def dashboard_process(folder: Path, settings: Dashboard) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            address, port = stack.enter_context(_spawn(folder, settings))
        except (OSError, FleetError) as error:
            logger.warning("the dashboard did not start: %s", describe(error))
        else:
            logger.info("dashboard: %s", address)
            if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ or "SSH_CONNECTION" in os.environ:
                tunnel = f"ssh -L {port}:{LOOPBACK}:{port} {socket.gethostname()}"
                logger.info("to reach it from another machine: %s", tunnel)
        yield
    logger.info("to see the run again: fleet dashboard %s", shlex.quote(str(folder)))


@contextmanager
def _spawn(folder: Path, settings: Dashboard) -> Iterator[tuple[str, int]]:
    """It ends when it is sent a line, or when the driver dies and its standard input closes."""
    with (
        web.listen(LOOPBACK, settings.port, or_any=True) as listener,
        open(records.log_path(folder, "dashboard"), "ab") as log,
    ):
        address, port = web.address(listener), listener.getsockname()[1]
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno()), folder, *settings.sinks],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C is for the driver, which closes the run first
        )
    try:
        yield address, port
    finally:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(b"\n", timeout=STOP_SECONDS if settings.sinks else 0.01)
        process.kill()
        process.wait(STOP_SECONDS)


def _main(descriptor: str, folder: str, *sinks: str) -> None:
    os.nice(19)
    from fleet.dashboard.app import make_app
    from fleet.dashboard.sinks import copying

    arguments = make_app(Path(folder)), socket.socket(fileno=int(descriptor))
    threading.Thread(target=web.serve, args=arguments, daemon=True).start()
    with copying(Path(folder), sinks):
        sys.stdin.readline()


if __name__ == "__main__":
    _main(*sys.argv[1:])
