"""The whole job: a cluster, a trainer, a fleet, and the loop."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fleet import ConfigError, Fleet
from fleet.control import cluster, placement
from fleet.control.launch import launch
from fleet.dashboard.companion import accompany
from fleet.plan import Plan
from fleet.train.checkpoints import Checkpointing
from fleet.train.group import start_trainer
from fleet.train.grpo import Step, grpo
from fleet.train.tasks import TASKS

logger = logging.getLogger(__name__)


def run_job(plan: Plan, on_step: Callable[[Step], None]) -> None:
    config, settings = plan.config, plan.config.train
    if settings is None:
        raise ConfigError("train: is null, so this fleet is for an outside trainer")
    if settings.pool is None and len({pool.profile for pool in plan.pools}) > 1:
        raise ConfigError("train.pool: is required, since the pools differ in profile")

    def show(folder: Path) -> None:
        last_to_end.enter_context(accompany(folder, config.dashboard))

    with (
        ExitStack() as last_to_end,  # so that a slow sink holds no GPU
        cluster.connect(plan),
        placement.reserve_replicas(plan) as reservations,  # before the trainer, which fits anywhere
        start_trainer(plan) as trainer,
        launch(plan, reservations, show) as (
            coordinator,
            folder,
        ),
    ):
        fleet = Fleet(plan, coordinator, folder)
        trainer.attach(fleet)
        checkpointing = Checkpointing(trainer, fleet, settings)
        checkpointing.resume()
        task = TASKS[settings.task](config.seed)
        done, ahead = checkpointing.updates, config.max_staleness
        for step in grpo(fleet, checkpointing, task, settings, done=done, ahead=ahead):
            on_step(step)
        logger.info("checkpoint: %s", checkpointing.latest())
