"""A task is problems, a reward and tools. All of it is checked before any engine starts."""

import logging
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from fleet.config import Task
from fleet.errors import ConfigError, describe
from fleet.models.prompts import PromptEncoder, Template, is_unfinished
from fleet.plan import Plan
from fleet.recipes import rewards
from fleet.recipes.data.problems import Problem, fingerprint, opening, problem_of
from fleet.recipes.data.rows import is_file, read_rows
from fleet.recipes.data.sources import Generated, Gym, Shuffled, Source, sums
from fleet.recipes.functions import Function
from fleet.recipes.tools import Dialogue
from fleet.types import Rollout

GYM = "reasoning-gym:"
GYM_SYSTEM = "Give your final answer between <answer> and </answer>."
BUILT_IN = ("exact", "math")
OF_THE_EPISODE = {"completion", "messages", "prompt", "row"}
"""What a reward may take besides `answer` and the columns."""
MAX_HELD_OUT = 100_000
NO_ANSWER = "a built-in reward needs an answer that is text or a number"
NO_TEMPLATE = " For a model without a chat template, set task.chat=false."

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedTask:
    settings: Task
    source: Source
    held_out: list[Problem]
    reward: Function
    tools: dict[str, Function]
    schemas: list[dict[str, Any]]
    """The JSON schemas that describe the tools to the model."""


def prepare_task(plan: Plan) -> tuple[LoadedTask, Dialogue | None]:
    """Load the task, and check that the model can encode its prompts and has room to reply."""
    task = load_task(plan.config.task, plan.config.seed)
    context, trusted = context_of(plan), plan.trusts_remote_code
    encoder = PromptEncoder(plan.model, trust_remote_code=trusted, context=lambda: context)
    dialogue = Dialogue(encoder.tokenizer, task.schemas, context) if task.tools else None
    if task.settings.dataset != "sums":
        source = task.source
        trained = source.problems if isinstance(source, Shuffled) else source.draw(1, 1)
        openings = ((one.place, opening(one, task.settings)) for one in trained + task.held_out)
        encode = dialogue.begin if dialogue else encoder.encode
        _check_prompts(openings, encode, encoder.template, context)
    return task, dialogue


def context_of(plan: Plan) -> int:
    """The longest sequence that the loop's pools all take."""
    chosen = plan.config.train.pool if plan.config.train else None
    engines = (pool.engine for pool in plan.pools if chosen in (None, pool.name))
    return int(min(e.get("max_model_len", plan.model.shape.max_positions) for e in engines))


def load_task(settings: Task, seed: int) -> LoadedTask:
    if not settings.chat and (settings.system or settings.tools):
        raise ConfigError("task.chat: a system message and tools need it")
    if settings.options and (settings.dataset == "sums" or is_file(settings.dataset)):
        raise ConfigError("task.options: are for a hub dataset or reasoning-gym")
    source: Source
    if settings.dataset == "sums":
        source, reward = Generated(sums, settings, seed), _reward(settings, "last_number")
        held_out = _hold_out(source, settings, reward)
    elif settings.dataset.startswith(GYM):
        name = settings.dataset.removeprefix(GYM)
        source = Generated(Gym(name, settings.options), settings, seed)
        reward = _reward(settings, "gym", name=name, options=settings.options)
        held_out = _hold_out(source, settings, reward)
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
        known = ", ".join(BUILT_IN)
        raise ConfigError(f"task.reward: expected {known} or module:function, not {spec!r}")
    return Function.find("task.reward", spec)


def _hold_out(generator: Generated, settings: Task, reward: Function) -> list[Problem]:
    (sample,) = generator.draw(1, 1)
    columns = {**sample.row, "answer": sample.answer}
    offered = OF_THE_EPISODE | {name for name, value in columns.items() if value is not None}
    if unknown := set(reward.requires) - offered:
        raise ConfigError(f"task.reward: it takes {min(unknown)!r}, which this task does not have")
    if isinstance(settings.held_out, str) or not 0 <= settings.held_out <= MAX_HELD_OUT:
        raise ConfigError(f"task.held_out: for a generated task, a number up to {MAX_HELD_OUT:,}")
    held_out = generator.hold_out(settings.held_out)
    _check_answers([sample, *held_out], reward)
    return held_out


def _split(settings: Task, reward: Function) -> tuple[list[Problem], list[Problem]]:
    """The problems to train on, and those held out. No prompt is among both."""
    name, options, wanted = settings.dataset, settings.options, settings.held_out
    problems = _read(name, options, settings, reward)
    if wanted == 0:
        return problems, []
    prints = [fingerprint(problem, settings) for problem in problems]
    if isinstance(wanted, int) and settings.split == "position" and 0 < wanted < len(problems):
        chosen = random.Random(0).sample(range(len(problems)), wanted)
        held_out = [problems[index] for index in sorted(chosen)]
    elif isinstance(wanted, int):
        # The lowest fingerprints, so that neither the seed nor the order of the rows matters, and
        # a row that comes or goes moves at most one other problem.
        distinct = dict(zip(prints, problems, strict=True))
        if not 0 <= wanted < len(distinct):
            raise ConfigError(
                f"task.held_out: must be from 0 to {len(distinct) - 1:,}, "
                f"since {name} has {len(distinct):,} different prompts"
            )
        held_out = [distinct[one] for one in sorted(distinct)[:wanted]]
    elif is_file(wanted):
        held_out = _read(wanted, {}, settings, reward)
    elif is_file(name):
        raise ConfigError(f"task.held_out: expected a number or a file, not {wanted!r}")
    else:
        held_out = _read(name, {**options, "split": wanted}, settings, reward)
    held = {fingerprint(problem, settings) for problem in held_out}
    kept = [problem for problem, one in zip(problems, prints, strict=True) if one not in held]
    if not kept:
        raise ConfigError(f"task.held_out: {wanted} has every prompt of {name}, so none is left")
    if isinstance(wanted, str) and (shared := len(problems) - len(kept)):
        logger.info("not training on %d row(s) of %s, whose prompts are held out", shared, name)
    return kept, held_out


def _read(name: str, options: dict[str, Any], settings: Task, reward: Function) -> list[Problem]:
    needed = [name for name in reward.requires if name not in OF_THE_EPISODE]
    if "answer" in (reward.takes or ()) or settings.answer_column != Task.answer_column:
        needed.append("answer")
    problems = [problem_of(place, row, settings, needed) for place, row in read_rows(name, options)]
    if not problems:
        raise ConfigError(f"{name}: it has no rows")
    _check_answers(problems, reward)
    return problems


def _check_answers(problems: list[Problem], reward: Function) -> None:
    if reward.module != rewards.__name__ or "answer" not in reward.requires:
        return
    read: set[str] = set()
    for _, answer, _, place in problems:
        if not isinstance(answer, str):
            raise ConfigError(f"{place}: {NO_ANSWER}")
        if reward.name == "math" and answer not in read:
            read.add(answer)
            try:
                rewards.expected_by_math(answer)
            except ValueError as error:
                raise ConfigError(f"{place}: {error}") from None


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


def _check_prompts(
    openings: Iterable[tuple[str, Any]],
    encode: Callable[[Any], Any],
    template: Template,
    limit: int,
) -> None:
    """A token is at least a byte, so a prompt with few enough bytes fits without being encoded."""
    overheads: dict[tuple[str, ...], int] = {}
    for place, prompt in openings:
        roles = () if isinstance(prompt, str) else tuple(message["role"] for message in prompt)
        usual = not (roles and (is_unfinished(prompt) or template.applied_in(prompt)))
        if usual and overheads.get(roles, limit) + len(str(prompt).encode()) < limit:
            continue
        try:
            ids = encode(prompt)
        except Exception as error:  # a chat template can raise anything
            raise ConfigError(f"{place}: cannot encode it: {describe(error)}") from None
        if isinstance(ids, Rollout):
            hint = "" if template.tokenizer.chat_template else NO_TEMPLATE
            raise ConfigError(f"{place}: cannot encode it: {ids.error_detail}.{hint}")
        if len(ids) >= limit:
            raise ConfigError(
                f"{place}: its {len(ids):,} tokens leave no room within "
                f"engine.max_model_len={limit:,}"
            )
        if usual:
            overheads[roles] = min(len(ids), overheads.get(roles, limit))
