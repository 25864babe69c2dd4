"""A task is problems, a reward and tools. All of it is checked before any engine starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fleet.config import Task, Train
from fleet.config.data_files import names_files, shown
from fleet.errors import ConfigError, describe
from fleet.models.dialogue import Dialogue
from fleet.models.model import fetch
from fleet.plan import Plan, PoolPlan
from fleet.plan.resume import has_begun
from fleet.recipes.data.columns import Needs, read_problems
from fleet.recipes.data.held_out import MAX_HELD_OUT, split
from fleet.recipes.data.lengths import Room, Ruler, fit
from fleet.recipes.data.problems import Problem
from fleet.recipes.data.shapes import shapes
from fleet.recipes.data.sources import Generated, Gym, Shuffled, Source, sums
from fleet.recipes.data.store import Subset
from fleet.recipes.functions import Function
from fleet.recipes.scoring import Scorer, VerlScorer, find_scorers
from fleet.recipes.teacher import check_images, check_vocabulary
from fleet.types import MAX_ROLLOUTS

TOYS = {"sums": (sums, "last_number"), "shapes": (shapes, "first_word")}
"""What makes each one's problems, and its reward."""
GYM = "reasoning-gym:"
GYM_SYSTEM = "Give your final answer between <answer> and </answer>."
GENERATED_TO_EVALUATE = 100


@dataclass(frozen=True)
class LoadedTask:
    settings: Task
    source: Source
    held_out: list[Problem]
    scorers: list[Scorer]
    tools: dict[str, Function]
    schemas: list[dict[str, Any]]
    """The JSON schemas that describe the tools to the model."""
    left_out: int = 0
    """How many rows `task.max_prompt_tokens` left out."""


def prepare_task(plan: Plan, train: Train) -> tuple[LoadedTask, Dialogue | None]:
    """Load the task, and check that the model can encode its prompts and has room to reply.

    `train` is not always the plan's: `fleet eval` plans no trainer.
    """
    if train.pool is None and plan.config.mixes_profiles:
        raise ConfigError(
            "train.pool: is required, since the pools differ in profile. "
            "With a trainer of your own, set train: null"
        )
    if plan.trainer and plan.config.weights.frozen:
        raise ConfigError(
            "weights.frozen: is for a trainer of your own, so set train: null. "
            "For the built-in one to train only a part, set train.layers or lora"
        )
    if plan.trainer and plan.config.lora:
        from fleet.recipes.trainer.adapter import check_adaptable  # slow to import

        check_adaptable(fetch(plan.model, weights=False), train.layers)
    teacher, context = teacher_of(plan, train), context_of(plan, train.pool)
    if teacher and teacher.max_model_len < context:
        raise ConfigError(
            f"pools.{teacher.name}: it takes {teacher.max_model_len:,} tokens, and must score "
            f"rollouts of up to {context:,}. Set one engine.max_model_len for both"
        )
    sees = all(pool.max_images for pool in _chosen(plan, train.pool))
    task = load_task(
        plan.config.task, plan.config.seed, needs_reward=not teacher, takes_images=sees
    )
    encoder = plan.encoder(lambda: max(context, task.settings.max_prompt_tokens or 0))
    if teacher:
        teachers = plan.encoder(lambda: context, teacher.name)
        check_vocabulary(teacher.name, encoder.tokenizer, teachers.tokenizer)
    if any(scorer.function.takes_fleet for scorer in task.scorers):
        for judge in plan.config.frozen_pools:
            plan.encoder(lambda: context, judge).encode("?")  # it raises if the template is bad
    dialogue = Dialogue(encoder.template, task.schemas) if task.tools else None
    if task.settings.dataset != "sums":
        ruler = Ruler(task.settings, encoder, dialogue.begin if dialogue else None)
        limit, generated = task.settings.max_prompt_tokens, _is_generated(task.settings)
        room = Room(context, train.max_tokens, limit, has_begun(plan.config), generated)
        task = _fit(task, ruler, room, plan.config.seed)
        if teacher and ruler.pictured:
            check_images(teacher.name, ruler.pictured, encoder, teachers)
        for pool in filter(None, [*_chosen(plan, train.pool), teacher]):
            if ruler.pictured and (most := len(ruler.pictured.images)) > pool.max_images:
                raise ConfigError(
                    f"{ruler.pictured.place}: it has {most} images, and by its "
                    f"engine.limit_mm_per_prompt, {pool.name} takes {pool.max_images}"
                )
    return task, dialogue


def _fit(task: LoadedTask, ruler: Ruler, room: Room, seed: int) -> LoadedTask:
    """Rows are left out after the split, so that no other row changes sides."""
    source = task.source
    trained = source.problems if isinstance(source, Shuffled) else source.draw(1, 1)
    kept, held_out = fit(trained, task.held_out, ruler, room)
    if left_out := len(trained) - len(kept) + len(task.held_out) - len(held_out):
        return replace(task, source=Shuffled(kept, seed), held_out=[*held_out], left_out=left_out)
    return task


def problems_to_evaluate(task: LoadedTask) -> list[Problem]:
    """For `fleet eval`: those that are held out, or else the whole dataset."""
    if task.held_out:
        return task.held_out
    if not isinstance(task.source, Shuffled):
        return task.source.draw(0, GENERATED_TO_EVALUATE)
    if len(task.source.problems) > MAX_HELD_OUT:
        raise ConfigError(f"task.held_out: is required for more than {MAX_HELD_OUT:,} rows")
    _limit_evaluation(len(task.source.problems), task.settings)
    return list(task.source.problems)


def _limit_evaluation(problems: int, settings: Task) -> None:
    if problems * settings.eval_samples > MAX_ROLLOUTS:
        raise ConfigError(
            f"task.eval_samples: an evaluation is limited to {MAX_ROLLOUTS:,} rollouts"
        )


def context_of(plan: Plan, chosen: str | None) -> int:
    """The longest sequence that the chosen pool takes, or that all of the policy's do."""
    return min(pool.max_model_len for pool in _chosen(plan, chosen))


def _chosen(plan: Plan, name: str | None) -> list[PoolPlan]:
    return [pool for pool in plan.policy_pools if name in (None, pool.name)]


def teacher_of(plan: Plan, train: Train) -> PoolPlan | None:
    name = replace(plan.config, train=train).teacher
    return next((pool for pool in plan.pools if pool.name == name), None)


def load_task(
    settings: Task, seed: int, *, needs_reward: bool = True, takes_images: bool = False
) -> LoadedTask:
    if not settings.chat and (settings.system or settings.tools):
        raise ConfigError("task.chat: a system message and tools need it")
    for key in "dataset", "held_out", "reward":
        if getattr(settings, key) == []:
            raise ConfigError(f"task.{key}: the list is empty")
    toy = TOYS.get(shown(settings.dataset)) if _is_generated(settings) else None
    if settings.options and (toy or names_files(settings.dataset)):
        raise ConfigError("task.options: are for a hub dataset or reasoning-gym")
    if settings.max_prompt_tokens and _is_generated(settings):
        raise ConfigError("task.max_prompt_tokens: is for a dataset, not a generated task")
    source: Source
    if settings.dataset == "shapes" and not (takes_images and settings.chat):
        raise ConfigError("task.dataset: shapes needs task.chat, and a model that takes images")
    if toy:
        make, reward = toy
        source, scorers = Generated(make, settings, seed), find_scorers(settings, reward)
        held_out = _hold_out(source, settings, scorers)
    elif _is_generated(settings):
        name = shown(settings.dataset).removeprefix(GYM)
        source = Generated(Gym(name, settings.options), settings, seed)
        scorers = find_scorers(settings, "gym", name=name, options=settings.options)
        held_out = _hold_out(source, settings, scorers)
        if not (settings.reward or settings.system):
            settings = replace(settings, system=GYM_SYSTEM)
    else:
        scorers = find_scorers(settings, "exact" if needs_reward else None)
        problems, held_out = split(settings, partial(_read, settings, scorers, takes_images))
        source = Shuffled(problems, seed)
    _limit_evaluation(len(held_out), settings)
    return LoadedTask(settings, source, held_out, scorers, *_tools(settings))


def _is_generated(settings: Task) -> bool:
    return isinstance(name := settings.dataset, str) and (name in TOYS or name.startswith(GYM))


def _hold_out(generator: Generated, settings: Task, scorers: list[Scorer]) -> list[Problem]:
    (sample,) = generator.draw(1, 1)
    offered = {name for name, value in sample.row.items() if value is not None}
    unknown = {name for scorer in scorers for name in scorer.columns} - offered
    if sample.answer is None and any("answer" in s.function.requires for s in scorers):
        unknown.add("answer")
    if unknown:
        raise ConfigError(f"task.reward: it takes {min(unknown)!r}, which this task does not have")
    if not (isinstance(settings.held_out, int) and 0 <= settings.held_out <= MAX_HELD_OUT):
        raise ConfigError(f"task.held_out: for a generated task, a number up to {MAX_HELD_OUT:,}")
    held_out = generator.hold_out(settings.held_out)
    _check_answers([sample, *held_out], scorers)
    return held_out


def _read(
    settings: Task,
    scorers: list[Scorer],
    takes_images: bool,
    name: str | list[str],
    options: dict[str, Any],
) -> Sequence[Problem]:
    takers = [scorer for scorer in scorers if scorer.takes_answer]
    needs = Needs(
        in_every_row=[c for s in scorers if not s.ALLOWS_EMPTY_ANSWER for c in s.columns],
        in_some_row=[c for s in scorers if s.ALLOWS_EMPTY_ANSWER for c in s.columns],
        answer=bool(takers) or settings.answer_column != Task.answer_column,
        allows_empty_answer=all(scorer.ALLOWS_EMPTY_ANSWER for scorer in takers or scorers),
        same_columns=any(scorer.ALLOWS_EMPTY_ANSWER for scorer in scorers),
        ground_truth=any(isinstance(scorer, VerlScorer) for scorer in takers),
        takes_images=takes_images,
    )
    problems = read_problems(name, options, settings, needs)
    _check_answers(problems, scorers)
    return problems


def _check_answers(problems: Sequence[Problem], scorers: list[Scorer]) -> None:
    """A check may be slow, so each answer has one, in the first row that has it."""
    hashes = np.fromiter((hash(repr(one.answer)) for one in problems), np.int64, len(problems))
    for problem in Subset(problems, np.sort(np.unique(hashes, return_index=True)[1])):
        for scorer in scorers:
            scorer.check(problem)


def _tools(settings: Task) -> tuple[dict[str, Function], list[dict[str, Any]]]:
    if not settings.tools:
        return {}, []
    from transformers.utils import get_json_schema  # slow to import

    tools, schemas = {}, []
    for spec in settings.tools:
        function = Function.find("task.tools", spec)
        try:
            schemas.append(get_json_schema(function.load()))
        except Exception as error:  # for a missing type or docstring
            raise ConfigError(f"task.tools: {describe(error)}") from None
        if (name := schemas[-1]["function"]["name"]) in tools:
            raise ConfigError(f"task.tools: two are named {name}")
        tools[name] = function
    return tools, schemas
