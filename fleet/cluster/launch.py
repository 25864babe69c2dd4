"""Bring a fleet up and take it down again, or find one that another job started."""

import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.actor import ActorProxy

from fleet.cluster import placement
from fleet.cluster.actors import UNLIMITED_CALLS, UNRECORDED, CoordinatorActor
from fleet.cluster.hardware import RayHardware
from fleet.cluster.nodes import on_node
from fleet.cluster.waiting import kill, while_responsive
from fleet.config.environment import TOKEN
from fleet.errors import FleetError, describe
from fleet.models.model import Model, fetch
from fleet.plan import Plan, resume
from fleet.runs import records
from fleet.runs.records import run_folder
from fleet.types import DeferralStatus, ReplicaStatus

PREFIX = "fleet-coordinator"
PROGRESS_EVERY_SECONDS = 15

logger = logging.getLogger(__name__)


@contextmanager
def launch(
    plan: Plan,
    reservations: dict[str, placement.Reservation],
    on_open: Callable[[Path], object] = lambda _: None,
) -> Iterator[tuple[Plan, ActorProxy[CoordinatorActor], Path]]:
    """The run's plan, the coordinator's handle and the run directory, once every replica is up.

    `on_open` is given the directory as soon as it exists.
    """
    with ExitStack() as stack:
        folder = run_folder(plan.config.run_dir)
        opened = resume.identity(plan.config)
        environment = plan.config.environment  # a template in run_dir now stands for the whole path
        environment = replace(environment, values=environment.values | {("run_dir",): str(folder)})
        config = replace(plan.config, run_dir=str(folder), environment=environment)
        plan = replace(plan, config=config)

        here = on_node(ray.get_runtime_context().get_node_id())  # as is the directory
        actor = ray.remote(CoordinatorActor)
        coordinator = actor.options(
            name=_name_for(folder),
            num_cpus=0,
            max_concurrency=UNLIMITED_CALLS,
            **here,
            **UNRECORDED,
        ).remote()
        stack.callback(kill, coordinator)

        def close(_: object, error: BaseException | None, __: object) -> None:
            closing = coordinator.close.remote(*_ending(error))
            while_responsive(closing, coordinator)

        hardware = RayHardware(plan, reservations, placement.patience(plan))
        while_responsive(coordinator.open.remote(plan, folder, hardware, opened), coordinator)
        logger.info("run directory: %s", folder)
        stack.push(close)
        if os.environ.get(TOKEN):  # or the node's other users could read what it guards
            folder.chmod(0o700)
        resume.forget_environment(plan.config, folder)
        on_open(folder)
        progress = _Progress(coordinator, list(reservations))
        while_responsive(coordinator.start.remote(), coordinator, progress.report)
        progress.report()
        _keep_vocabulary(plan.model, folder / records.TOKENIZER)
        for pool in (pool for pool in plan.pools if pool.frozen):
            _keep_vocabulary(pool.model, folder / records.tokenizer_name(pool.name))
        yield plan, coordinator, folder


def _keep_vocabulary(model: Model, file: Path) -> None:
    """With it, the dashboard shows tokens as text on a machine that lacks the model."""
    try:
        if (tokenizer := fetch(model, weights=False) / records.TOKENIZER).exists():
            shutil.copyfile(tokenizer, partial := file.with_name(f".{file.name}"))
            partial.rename(file)
    except Exception as error:  # of the hub or the disk, and no reason to stop a run
        logger.warning("the dashboard will show tokens as ids: %s", describe(error))


class _Progress:
    def __init__(self, coordinator: ActorProxy[CoordinatorActor], replicas: list[str]) -> None:
        self._coordinator = coordinator
        self._starting = replicas
        self._deferrals: set[tuple[str, DeferralStatus]] = set()
        self._began = self._reported = time.monotonic()
        logger.info("starting %d engine(s); their logs are in its logs/", len(replicas))

    def report(self) -> None:
        status = while_responsive(self._coordinator.status.remote(), self._coordinator)
        now = time.monotonic()
        for replica in status.replicas:
            if replica.name in self._starting and replica.pid:
                self._starting.remove(replica.name)
                logger.info("%s has started (%.0f s)", replica.name, now - self._began)
                self._report_deferral(replica)
        if self._starting and now - self._reported >= PROGRESS_EVERY_SECONDS:
            self._reported = now
            logger.info("%d still starting (%.0f s)", len(self._starting), now - self._began)

    def _report_deferral(self, replica: ReplicaStatus) -> None:
        deferral = replica.kernel.deferral if replica.kernel else None
        if deferral and (replica.pool, deferral) not in self._deferrals:
            self._deferrals.add((replica.pool, deferral))
            logger.info("%s: deferred finalization is %s", replica.pool, deferral)


def _name_for(folder: Path) -> str:
    """Always new, so that it is the run directory that refuses a second writer, and says why."""
    return f"{PREFIX}:{secrets.token_hex(4)}:{folder}"


def find(run_dir: str | os.PathLike[str] | None) -> tuple[ActorProxy[CoordinatorActor], Path]:
    """The coordinator's handle, and its run directory."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    ours = (actor for actor in actors if actor["name"].startswith(f"{PREFIX}:"))
    fleets = [(actor, Path(actor["name"].split(":", 2)[2])) for actor in ours]
    ending = Path(run_dir or "").expanduser().parts[::-1]
    matches = [(a, folder) for a, folder in fleets if folder.parts[::-1][: len(ending)] == ending]
    if len(matches) != 1:
        running = ", ".join(sorted(str(folder) for _, folder in fleets)) or "none"
        problem = "several fleets fit, so name one's run_dir" if matches else "no such fleet"
        raise FleetError(f"{problem}. Running on this Ray cluster: {running}")
    ((actor, folder),) = matches
    return ray.get_actor(**actor), folder


def _ending(error: BaseException | None) -> tuple[str | None, bool]:
    """The failure that ended the job, if one did, and whether a signal did."""
    while isinstance(error, ray.exceptions.RayTaskError):  # its own first line names no cause
        error = error.cause
    if isinstance(error, SystemExit):
        is_signal = isinstance(error.code, int) and error.code > 128  # as shells have it
        return describe(error) if error.code and not is_signal else None, is_signal
    return (describe(error), False) if isinstance(error, Exception) else (None, error is not None)
