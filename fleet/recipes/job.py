"""The whole job: a task, a cluster, a trainer, a fleet, and the loop."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from fleet import ConfigError, Fleet
from fleet.cluster import connection, placement
from fleet.cluster.launch import launch
from fleet.dashboard.companion import accompany
from fleet.models.prompts import Template
from fleet.plan import Plan
from fleet.recipes.checkpoints import Checkpointing
from fleet.recipes.episodes import Player
from fleet.recipes.group import start_trainer
from fleet.recipes.grpo import Evaluation, Step, grpo
from fleet.recipes.sandbox import Sandbox
from fleet.recipes.task.prepare import context_of, prepare_task
from fleet.recipes.task.replies import Replies
from fleet.runs import records

logger = logging.getLogger(__name__)


def run_job(plan: Plan, report: Callable[[Step | Evaluation], None]) -> None:
    config, settings = plan.config, plan.config.train
    if settings is None:
        raise ConfigError("train: is null, so this fleet is for an outside trainer")
    if settings.pool is None and len({pool.profile for pool in plan.pools}) > 1:
        raise ConfigError("train.pool: is required, since the pools differ in profile")
    task, dialogue = prepare_task(plan)

    def show(folder: Path) -> None:
        last_to_end.enter_context(accompany(folder, config.dashboard))

    with ExitStack() as last_to_end, ExitStack() as stack:  # so that a slow sink holds no GPU
        stack.enter_context(connection.connect(plan))
        plan = placement.fit(plan)
        reservations = stack.enter_context(placement.reserve_replicas(plan))
        trainer = stack.enter_context(start_trainer(plan))  # second, since it fits anywhere
        fleet = Fleet(*stack.enter_context(launch(plan, reservations, show)))
        trainer.attach(fleet)
        checkpointing = Checkpointing(trainer, fleet, settings)
        checkpointing.resume()

        functions, log = (
            [task.reward, *task.tools.values()],
            records.log_path(fleet.run_dir, "task"),
        )
        sandbox = Sandbox(functions, config.task.workers, config.timeouts, log)
        stack.callback(sandbox.close)
        replies, context = Replies(Template(fleet.tokenizer)), context_of(plan)
        player = Player(fleet, task, sandbox.run, settings.pool, dialogue, context, replies)
        loop = grpo(
            player,
            checkpointing,
            settings,
            done=checkpointing.updates,
            evaluated=checkpointing.evaluated(),
            ahead=config.max_staleness,
        )
        for progress in stack.enter_context(closing(loop)):
            report(progress)
        logger.info("checkpoint: %s", checkpointing.latest())
