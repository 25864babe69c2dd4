"""The whole job: a cluster, a trainer, a fleet, the loop and a checkpoint."""

import logging
from collections.abc import Callable

from fleet import ConfigError, Fleet
from fleet.control import cluster
from fleet.plan import Plan
from fleet.runs import records
from fleet.train.group import start_trainer
from fleet.train.grpo import Step, grpo
from fleet.train.tasks import TASKS

logger = logging.getLogger(__name__)


def run_job(plan: Plan, on_step: Callable[[Step], None]) -> None:
    config, settings = plan.config, plan.config.train
    if settings is None:
        raise ConfigError("train: is null, so this fleet is for an outside trainer")
    with cluster.connect(plan), start_trainer(plan) as trainer, Fleet.start(config) as fleet:
        trainer.attach(fleet)
        for step in grpo(fleet, trainer, TASKS[settings.task](config.seed), settings):
            on_step(step)
        checkpoint = fleet.run_dir / records.CHECKPOINTS / records.step_name(settings.steps)
        trainer.save(checkpoint)
        logger.info("checkpoint: %s", checkpoint)
