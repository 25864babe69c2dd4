"""Read and check all of a task, before any engine starts."""

import random
from dataclasses import dataclass, replace
from typing import Any

from fleet.config import Task
from fleet.errors import ConfigError, describe
from fleet.task import rewards
from fleet.task.functions import Function
from fleet.task.problems import Problem, problem_of
from fleet.task.rows import is_file, read_rows
from fleet.task.sources import Gym, Shuffled, Source, Sums

GYM = "reasoning-gym:"
GYM_SYSTEM = "Give your final answer between <answer> and </answer>."
BUILT_IN = ("exact", "math")
OF_THE_EPISODE = {"completion", "messages", "prompt", "row"}
"""What a reward may take besides `answer` and the columns."""
MAX_HELD_OUT = 100_000


@dataclass(frozen=True)
class LoadedTask:
    settings: Task
    source: Source
    held_out: list[Problem]
    reward: Function
    tools: dict[str, Function]
    schemas: list[dict[str, Any]]
    """Of the tools."""


def load_task(settings: Task, seed: int) -> LoadedTask:
    if not settings.chat and (settings.system or settings.tools):
        raise ConfigError("task.chat: a system message and tools need it")
    if settings.options and (settings.dataset == "sums" or is_file(settings.dataset)):
        raise ConfigError("task.options: are for a hub dataset or reasoning-gym")
    source: Source
    if settings.dataset == "sums":
        source, reward = Sums(seed), _reward(settings, "last_number")
        held_out = _held_back(source, settings, reward)
    elif settings.dataset.startswith(GYM):
        name = settings.dataset.removeprefix(GYM)
        source = Gym(name, settings.options, seed)
        reward = _reward(settings, "gym", name=name, options=settings.options)
        held_out = _held_back(source, settings, reward)
        if not (settings.reward or settings.system):
            settings = replace(settings, system=GYM_SYSTEM)
    else:
        reward = _reward(settings, "exact")
        problems, held_out = _split(settings, reward)
        source = Shuffled(problems, seed)
    if len(held_out) > MAX_HELD_OUT:
        raise ConfigError(f"task.held_out: is limited to {MAX_HELD_OUT:,} problems")
    return LoadedTask(settings, source, held_out, reward, *_tools(settings))


def _reward(settings: Task, default: str, **fixed: Any) -> Function:
    spec = settings.reward
    if spec is None or spec in BUILT_IN:
        name, fixed = (spec, {}) if spec else (default, fixed)
        harmless = name in ("exact", "last_number")
        spec = f"{rewards.__name__}:{name}"
        return Function.find("task.reward", spec, fixed=fixed, harmless=harmless)
    if ":" not in spec:
        raise ConfigError(f"task.reward: expected exact, math or module:function, not {spec!r}")
    return Function.find("task.reward", spec)


def _held_back(generator: Source, settings: Task, reward: Function) -> list[Problem]:
    (sample,) = generator.draw(1, 1)
    columns = {**sample.row, "answer": sample.answer}
    offered = OF_THE_EPISODE | {name for name, value in columns.items() if value is not None}
    if unknown := set(reward.requires) - offered:
        raise ConfigError(f"task.reward: it takes {min(unknown)!r}, which this task does not have")
    if isinstance(settings.held_out, str) or not 0 <= settings.held_out <= MAX_HELD_OUT:
        raise ConfigError(f"task.held_out: for a generated task, a number up to {MAX_HELD_OUT:,}")
    return generator.draw(0, settings.held_out) if settings.held_out else []


def _split(settings: Task, reward: Function) -> tuple[list[Problem], list[Problem]]:
    """The same rows are held out whatever the seed, so that runs can be compared."""
    name, options, held_out = settings.dataset, settings.options, settings.held_out
    problems = _read(name, options, settings, reward)
    if isinstance(held_out, str):
        if not (is_file(held_out) or is_file(name)):
            return problems, _read(name, {**options, "split": held_out}, settings, reward)
        if not is_file(held_out):
            raise ConfigError(f"task.held_out: expected a number or a file, not {held_out!r}")
        return problems, _read(held_out, {}, settings, reward)
    if not 0 <= held_out < len(problems):
        raise ConfigError(f"task.held_out: must be from 0 to {len(problems) - 1:,} for {name}")
    chosen = set(random.Random(0).sample(range(len(problems)), held_out))
    kept = [problem for index, problem in enumerate(problems) if index not in chosen]
    return kept, [problems[index] for index in sorted(chosen)]


def _read(name: str, options: dict[str, Any], settings: Task, reward: Function) -> list[Problem]:
    needed = [name for name in reward.requires if name not in OF_THE_EPISODE]
    if "answer" in (reward.takes or ()) or settings.answer_column != Task.answer_column:
        needed.append("answer")
    problems = []
    for place, row in read_rows(name, options):
        problems.append(problem := problem_of(place, row, settings, needed))
        if reward.module == rewards.__name__ and not isinstance(problem.answer, str):
            raise ConfigError(
                f"{place}: a built-in reward needs an answer that is text or a number"
            )
    if not problems:
        raise ConfigError(f"{name}: it has no rows")
    return problems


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
