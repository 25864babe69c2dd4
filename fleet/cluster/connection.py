"""Join the Ray cluster that the user chose, or start a private one."""

import logging
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from fleet.cluster import ray_private
from fleet.environment import overriding
from fleet.errors import FleetError, describe
from fleet.plan import Plan

START_SECONDS = 120
STOP_SECONDS = 60

logger = logging.getLogger(__name__)

# A process has one Ray connection, which every fleet in it shares.
_lock = threading.Lock()
_connection = ExitStack()
_users = 0
_ours = False


def is_ours() -> bool:
    return _ours


@contextmanager
def connect(plan: Plan | None) -> Iterator[None]:
    """Only an explicit choice joins a cluster: `ray.init` before, or RAY_ADDRESS, as in a job.

    Without a plan there is nothing to start a private one for.
    """
    global _users
    with _lock:
        if not ray.is_initialized():
            chosen = os.environ.get("RAY_ADDRESS", "") not in ("", "local")
            if not (chosen or plan):
                raise FleetError("there is no cluster to look in: run as a job, or set RAY_ADDRESS")
            _connection.enter_context(_private(plan) if plan and not chosen else _join())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _connection.close()


@contextmanager
def _join(**options: object) -> Iterator[None]:
    try:
        ray.init(logging_level=logging.WARNING, log_to_driver=False, **options)  # type: ignore[arg-type]
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise FleetError(f"cannot join the Ray cluster: {describe(error)}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private(plan: Plan) -> Iterator[None]:
    global _ours
    logger.info("starting a local Ray cluster")
    # Or a thread that calls Ray after the end would start a head with none of these precautions.
    ray_private.disable_auto_init()
    with ExitStack() as stack:
        stack.enter_context(using(private_environment()))
        address = stack.enter_context(_head(plan.cpus))
        # The head has a private HOME. Its workers need the real one, for the model cache.
        home = {"env_vars": {"HOME": str(Path.home())}}
        stack.enter_context(_join(address=address, runtime_env=home))
        _ours = True
        try:
            yield
        finally:
            _ours = False


@contextmanager
def using(environment: Mapping[str, str]) -> Iterator[None]:
    """Put this process in a private cluster's environment, even though Ray is already imported."""
    try:
        with overriding(environment), ray_private.on_loopback():
            ray_private.forget_token()
            yield
    finally:
        ray_private.forget_token()


def private_environment() -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, it keeps Ray on loopback
        "RAY_worker_niceness": "0",  # or a busy trainer in the driver would starve the coordinator
        # Nothing reads them here, and they would grow in Ray's own processes.
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }


@contextmanager
def _head(cpus: float) -> Iterator[str]:
    head = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("head.py")), str(cpus)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is for the driver, which then closes in order
    )
    assert head.stdin and head.stdout
    with ThreadPoolExecutor(1) as reader, head.stdout:
        try:
            announced = reader.submit(head.stdout.readline)
            try:
                address = announced.result(START_SECONDS).strip()
            except TimeoutError:
                raise FleetError(f"Ray did not start within {START_SECONDS} s") from None
            if not address:
                raise FleetError("the local Ray cluster did not start; its error is above")
            yield address
        finally:
            head.stdin.close()
            try:
                head.wait(STOP_SECONDS)
            finally:
                head.kill()
