"""`fleet run`: start a cluster, a trainer and a fleet, run the loop, and print its progress."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from fleet import ConfigError, Fleet
from fleet.cluster import connection, placement
from fleet.cluster.launch import launch
from fleet.dashboard.process import dashboard_process
from fleet.models.prompts import Template
from fleet.plan import Plan
from fleet.recipes.episodes import EpisodeRunner
from fleet.recipes.loop import Evaluation, Step, grpo
from fleet.recipes.rewards.replies import Replies
from fleet.recipes.sandbox import Sandbox
from fleet.recipes.task import context_of, prepare_task
from fleet.recipes.trainer.checkpoints import Checkpointing
from fleet.recipes.trainer.group import start_trainer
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
        last_to_end.enter_context(dashboard_process(folder, config.dashboard))

    with ExitStack() as last_to_end, ExitStack() as stack:  # so that a slow sink holds no GPU
        stack.enter_context(connection.connect(plan))
        plan = placement.fit(plan)
        reservations = stack.enter_context(placement.reserve_replicas(plan))
        borrowed = placement.gpus_of(reservations.values())
        trainer = stack.enter_context(start_trainer(plan, borrowed))  # second: it fits anywhere
        fleet = Fleet(*stack.enter_context(launch(plan, reservations, show)))
        trainer.attach(fleet)
        saving = Checkpointing(trainer, fleet, settings)
        saving.resume()

        functions = [task.reward, *task.tools.values()]
        log = records.log_path(fleet.run_dir, "task")
        sandbox = Sandbox(functions, config.task.workers, config.timeouts, log)
        stack.callback(sandbox.close)
        replies, context = Replies(Template(fleet.tokenizer)), context_of(plan)
        runner = EpisodeRunner(fleet, task, sandbox.run, settings.pool, dialogue, context, replies)
        done, evaluated, ahead = saving.updates, saving.evaluated(), config.max_staleness
        loop = grpo(runner, saving, settings, done=done, evaluated=evaluated, ahead=ahead)
        for progress in stack.enter_context(closing(loop)):
            report(progress)
        logger.info("checkpoint: %s", saving.latest())


def print_progress(progress: Step | Evaluation, *, of: int) -> None:
    episodes, metrics = progress.episodes, progress.metrics
    failed = (episode.rollout for episode in episodes if episode.rollout.error)
    errors = Counter(f"{r.error} on {r.replica or 'no replica'}" for r in failed)
    if failures := [episode.reward_failure for episode in episodes if episode.reward_failure]:
        errors[f"in the reward, the first with {failures[0]!r:.200}"] = len(failures)
    reward = f"reward {metrics['reward_mean']:.2f}"
    counts = f"errors {errors.total()}/{len(episodes)}"
    if cut_off := metrics["cut_off_fraction"]:
        reward += f"  cut off {cut_off:.0%}"
    if isinstance(progress, Evaluation):
        parts = [f"held out, after {progress.after} steps", reward, counts]
    else:
        report = progress.report
        parts = [
            f"step {progress.number:{len(str(of))}}/{of}",
            reward,
            f"kl {metrics['mismatch_kl']:.4f}",
            counts,
            f"version {report.version} on {len(report.replicas)} replica(s)"
            f" in {sum(report.seconds.values()):.1f} s",
        ]
    print(*parts, *(f"[{count} {what}]" for what, count in errors.items()), sep="  ", flush=True)
