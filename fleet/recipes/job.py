"""`fleet run` and `fleet eval`: start all that the loop needs, run it, and print its progress."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from fleet import ConfigError, Fleet
from fleet.cluster import connection, placement
from fleet.cluster.launch import launch
from fleet.config import Config, Train
from fleet.dashboard.process import dashboard_process
from fleet.models.dialogue import Dialogue
from fleet.models.prompts import Template
from fleet.plan import Plan, make_plan
from fleet.recipes.episodes import EpisodeRunner
from fleet.recipes.loop import Evaluation, Step, evaluate, require_a_score, train
from fleet.recipes.rewards.replies import Replies
from fleet.recipes.sandbox import Sandbox
from fleet.recipes.scoring import BuiltInScorer, find_scorers
from fleet.recipes.task import (
    LoadedTask,
    context_of,
    prepare_task,
    problems_to_evaluate,
    teacher_of,
)
from fleet.recipes.teacher import Teacher
from fleet.recipes.trainer.checkpoints import Checkpointing
from fleet.recipes.trainer.group import start_trainer
from fleet.runs import records

SCORES = {"teacher_kl": "teacher kl {:.3f}", "reward_mean": "reward {:.2f}"}

logger = logging.getLogger(__name__)


def run_job(plan: Plan, report: Callable[[Step | Evaluation], None]) -> None:
    config, settings = plan.config, plan.config.train
    if settings is None:
        raise ConfigError("train: is null, so this fleet is for an outside trainer")
    task, dialogue = prepare_task(plan, settings)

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

        runner = stack.enter_context(_runner(plan, settings, fleet, task, dialogue))
        done, evaluated, ahead = saving.steps, saving.evaluated(), config.max_staleness
        loop = train(runner, saving, settings, done=done, evaluated=evaluated, ahead=ahead)
        for progress in stack.enter_context(closing(loop)):
            report(progress)
        logger.info("checkpoint: %s", saving.latest())


def evaluate_model(config: Config) -> Evaluation:
    """As the loop would, with no trainer beside the replicas."""
    settings = config.train or Train()
    plan = make_plan(replace(_without_idle_pools(config), train=None, colocate=False, resume=False))
    task, dialogue = prepare_task(plan, settings)
    problems = problems_to_evaluate(task)
    with ExitStack() as stack:
        stack.enter_context(connection.connect(plan))
        plan = placement.fit(plan)
        reservations = stack.enter_context(placement.reserve_replicas(plan))
        plan = replace(plan, config=replace(plan.config, train=settings))  # for the saved config
        fleet = Fleet(*stack.enter_context(launch(plan, reservations)))
        runner = stack.enter_context(_runner(plan, settings, fleet, task, dialogue))
        evaluation = asyncio.run(evaluate(runner, problems, settings))
        require_a_score(evaluation.episodes)
        return evaluation


def _without_idle_pools(config: Config) -> Config:
    """A reward may ask any pool. A teacher is of use only if there is no reward to measure."""
    scorers = find_scorers(config.task, None)
    if any(scorer.function.takes_fleet for scorer in scorers):
        return config
    idle = config.frozen_pools.keys() - {None if scorers else config.teacher}
    return replace(config, pools={n: pool for n, pool in config.pools.items() if n not in idle})


@contextmanager
def _runner(
    plan: Plan, settings: Train, fleet: Fleet, task: LoadedTask, dialogue: Dialogue | None
) -> Iterator[EpisodeRunner]:
    config, log = plan.config, records.log_path(fleet.run_dir, "task")
    functions = [*(scorer.function for scorer in task.scorers), *task.tools.values()]
    replies = None  # decoding each prompt and reply again serves only the built-in rewards
    if any(isinstance(scorer, BuiltInScorer) for scorer in task.scorers):
        replies = Replies(Template(fleet.tokenizer, **config.chat_template_kwargs))
    context = context_of(plan, settings.pool)
    pool = teacher_of(plan, settings)
    teacher = Teacher(fleet, pool.name, pool.model.shape.vocabulary) if pool else None
    with closing(Sandbox(functions, config.task.workers, config.timeouts, log, fleet)) as sandbox:
        yield EpisodeRunner(
            fleet, task, sandbox.run, settings.pool, dialogue, context, replies, teacher
        )


def print_progress(progress: Step | Evaluation, *, of: int) -> None:
    metrics = progress.metrics
    scores = [form.format(metrics[name]) for name, form in SCORES.items() if name in metrics]
    if passes := [name for name in metrics if name.startswith("pass@") and "/" not in name]:
        scores.append(f"{passes[-1]} {metrics[passes[-1]]:.2f}")
    if cut_off := metrics["cut_off_fraction"]:
        scores.append(f"cut off {cut_off:.0%}")
    errors = _errors(progress)
    counts = f"errors {errors.total()}/{len(progress.episodes)}"
    if isinstance(progress, Evaluation):
        parts = [f"held out, after {progress.after} steps", *scores, counts]
    else:
        report = progress.report
        parts = [
            f"step {progress.number:{len(str(of))}}/{of}",
            *scores,
            f"kl {metrics['mismatch_kl']:.4f}" if "mismatch_kl" in metrics else "no signal",
            counts,
            f"version {report.version} on {len(report.replicas)} replica(s)"
            f" in {sum(report.seconds.values()):.1f} s",
        ]
    print(*parts, *(f"[{count} {what}]" for what, count in errors.items()), sep="  ", flush=True)
    if isinstance(progress, Step):  # it was published in a worker, whose own log nobody sees
        for warning in progress.report.warnings:
            logger.warning("warning: %s", warning)


def results_of(evaluation: Evaluation) -> dict[str, float]:
    """What `fleet eval` prints. It logs the errors by kind."""
    for what, count in _errors(evaluation).items():
        logger.warning("%d failed: %s", count, what)
    failed = sum(episode.rollout.error is not None for episode in evaluation.episodes)
    return {"rollouts": len(evaluation.episodes), "errors": failed, **evaluation.metrics}


def _errors(progress: Step | Evaluation) -> Counter[str]:
    failed = (episode.rollout for episode in progress.episodes if episode.rollout.error)
    errors = Counter(f"{r.error} on {r.replica or 'no replica'}" for r in failed)
    if failures := [e.reward_failure for e in progress.episodes if e.reward_failure]:
        errors[f"in the reward, the first with {failures[0]!r:.200}"] = len(failures)
    if failures := [e.teacher_failure for e in progress.episodes if e.teacher_failure]:
        errors[f"at the teacher, the first with {failures[0]!r:.200}"] = len(failures)
    return errors
