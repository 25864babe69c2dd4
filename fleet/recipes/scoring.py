"""Calls the task's rewards as each was written to be called: in our form, verl's or TRL's."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, SupportsFloat

from fleet.config import Task
from fleet.errors import ConfigError
from fleet.recipes import rewards
from fleet.recipes.data.problems import Problem
from fleet.recipes.functions import Function, FunctionCall, Outcome

if TYPE_CHECKING:
    from fleet.recipes.episodes import Episode

BUILT_IN = ("exact", "math")
NO_ANSWER = "a built-in reward needs an answer that is text or a number"

Execute = Callable[[FunctionCall], Awaitable[Outcome]]


class Score(NamedTuple):
    value: float | None
    """None if the reward does not apply."""
    extras: Mapping[str, float] = {}
    """Further numbers that it reported."""


class Progress(NamedTuple):
    done: int
    steps: int


@dataclass(frozen=True)
class Scorer:
    """One reward of the task. This form is ours: `score(completion, answer, ...)`."""

    function: Function
    name: str
    weight: float = 1.0

    OFFERED: ClassVar = {
        *("completion", "messages", "finish_reason", "tokens"),
        *("prompt", "answer", "row"),
    }
    ALLOWS_EMPTY_ANSWER = False

    @property
    def columns(self) -> list[str]:
        """Those that every row must have."""
        return [name for name in self.function.requires if name not in self.OFFERED]

    @property
    def takes_answer(self) -> bool:
        """Whether the column of answers must exist."""
        function = self.function
        return "answer" in (function.requires if function.takes_any else function.names)

    def check(self, problem: Problem) -> None:
        """Raises if it is known that it cannot grade this problem."""

    async def scores(
        self, problem: Problem, episodes: Sequence["Episode"], execute: Execute, at: Progress
    ) -> list[Outcome]:
        offers = (self.function.choose(self._offer(problem, episode)) for episode in episodes)
        calls = (FunctionCall(self.function, arguments, _as_score) for arguments in offers)
        return await asyncio.gather(*map(execute, calls))

    def _offer(self, problem: Problem, episode: "Episode") -> dict[str, Any]:
        ended = {"finish_reason": episode.turns[-1].finish_reason, "tokens": episode.written}
        said = {"completion": episode.turns[-1].text, "messages": episode.messages}
        asked = {"prompt": problem.prompt, "answer": problem.answer, "row": problem.row}
        return {**ended, **problem.row, **asked, **said}


class BuiltInScorer(Scorer):
    def check(self, problem: Problem) -> None:
        if self.takes_answer and not isinstance(problem.answer, str):
            raise ConfigError(f"{problem.place}: {NO_ANSWER}")
        if self.function.name == "math":
            try:
                rewards.expected_by_math(problem.answer)
            except ValueError as error:
                raise ConfigError(f"{problem.place}: {error}") from None

    def _offer(self, problem: Problem, episode: "Episode") -> dict[str, Any]:
        return super()._offer(problem, episode) | {"completion": episode.reply}


class VerlScorer(Scorer):
    """`compute_score(data_source, solution_str, ground_truth, extra_info)`."""

    OFFERED: ClassVar = {"data_source", "solution_str", "ground_truth", "extra_info"}
    ALLOWS_EMPTY_ANSWER = True  # as verl's files have where a model is the judge

    @property
    def takes_answer(self) -> bool:
        return "ground_truth" in self.function.names

    def _offer(self, problem: Problem, episode: "Episode") -> dict[str, Any]:
        if isinstance(extra := problem.row.get("extra_info") or {}, dict):
            extra = {**extra, "num_turns": 2 * len(episode.turns)}  # verl counts both sides'
        return {name: problem.row[name] for name in self.columns} | {
            "data_source": problem.row.get("data_source"),
            "solution_str": "\n".join(message["content"] for message in episode.completion),
            "ground_truth": problem.ground_truth,
            "extra_info": extra,
        }


class TrlScorer(Scorer):
    """`reward(prompts, completions, **columns)`, which is given one group at a time."""

    OFFERED: ClassVar = {
        *("prompts", "completions", "completion_ids", "answer"),
        *("trainer_state", "log_metric", "log_extra"),
    }
    ALLOWS_EMPTY_ANSWER = True  # it may return None for such a row

    async def scores(
        self, problem: Problem, episodes: Sequence["Episode"], execute: Execute, at: Progress
    ) -> list[Outcome]:
        """If the call fails, each is scored alone, so that only the one to blame has no reward."""
        together = await execute(self._call(problem, episodes, at))
        if together.failure is None:
            return list(map(Outcome, together.value))
        if len(episodes) == 1:
            return [together]
        alone = (self.scores(problem, [episode], execute, at) for episode in episodes)
        return [outcome for (outcome,) in await asyncio.gather(*alone)]

    def _call(self, problem: Problem, episodes: Sequence["Episode"], at: Progress) -> FunctionCall:
        columns = {"answer": problem.ground_truth, **problem.row, "prompts": problem.prompt}
        ours = ("prompt", "completion")  # which TRL does not pass on either
        is_text, logs = isinstance(problem.prompt, str), _Logs(len(episodes))
        taken = {k: v for k, v in self.function.choose(columns).items() if k not in ours}
        # Copies, since TRL has a row for each rollout, and a function may change it.
        offered = {name: [deepcopy(cell) for _ in episodes] for name, cell in taken.items()} | {
            "completions": [e.turns[-1].text if is_text else e.completion for e in episodes],
            "completion_ids": [episode.rollout.token_ids for episode in episodes],
            "trainer_state": SimpleNamespace(global_step=at.done, max_steps=at.steps),
            "log_metric": logs.log_metric,
            "log_extra": logs.log_extra,
        }
        return FunctionCall(self.function, self.function.choose(offered), logs.scores)


class _Logs:
    """Takes what a TRL reward logs, in the process that calls it."""

    def __init__(self, count: int) -> None:
        self._extras: list[dict[str, Any]] = [{} for _ in range(count)]

    def log_metric(self, name: str, value: Any) -> None:
        self.log_extra(name, [value] * len(self._extras))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        for extras, value in zip(self._extras, values, strict=False):
            extras[column] = value

    def scores(self, result: Any) -> list[Score]:
        """NaN is how an array says None, and TRL takes it so."""
        if len(values := list(result)) != len(self._extras):
            raise ValueError(f"it returned {len(values)} rewards for {len(self._extras)} replies")
        return [
            Score(None if value is None or value != value else _number(value), _numbers(extras))
            for value, extras in zip(values, self._extras, strict=True)
        ]


def find_scorers(settings: Task, default: str | None, **fixed: Any) -> list[Scorer]:
    """`default` is the built-in reward for a task that names none, and is called with `fixed`."""
    specs = [settings.reward] if isinstance(settings.reward, str) else settings.reward or []
    weights = settings.reward_weights or [1.0] * max(1, len(specs))
    if len(weights) != max(1, len(specs)) or not all(map(math.isfinite, weights)):
        raise ConfigError("task.reward_weights: expected one finite number for each reward")
    if not specs:
        return [BuiltInScorer(_built_in(default, fixed), default, weights[0])] if default else []
    if len(set(specs)) < len(specs):
        raise ConfigError("task.reward: it names the same function twice")
    functions = list(map(_find, specs))
    names = [function.name for function in functions]
    return [
        _form_of(function)(function, spec if names.count(name) > 1 else name, weight)
        for spec, function, name, weight in zip(specs, functions, names, weights, strict=True)
    ]


async def score(
    scorers: Sequence[Scorer],
    problem: Problem,
    episodes: Sequence["Episode"],
    execute: Execute,
    at: Progress,
) -> None:
    """Give each episode its parts, and their weighted sum unless one failed or none applies."""
    pending = (scorer.scores(problem, episodes, execute, at) for scorer in scorers)
    for episode, *outcomes in zip(episodes, *await asyncio.gather(*pending), strict=True):
        terms = []
        for scorer, (scored, failure) in zip(scorers, outcomes, strict=True):
            if failure is not None:
                named = f"{scorer.name}: {failure}" if len(scorers) > 1 else failure
                episode.reward_failure = episode.reward_failure or named
                continue
            episode.parts |= {f"{scorer.name}/{key}": one for key, one in scored.extras.items()}
            if scored.value is not None:
                episode.parts[scorer.name] = scored.value
                terms.append(scorer.weight * scored.value)
        episode.reward = sum(terms) if terms and not episode.reward_failure else None


def _find(spec: str) -> Function:
    if spec in BUILT_IN:
        return _built_in(spec, {})
    if spec.endswith(".py"):  # as verl takes a file
        spec += ":compute_score"
    if ":" not in spec:
        known = ", ".join(BUILT_IN)
        raise ConfigError(f"task.reward: expected {known} or module:function, not {spec!r}")
    return Function.find("task.reward", spec).as_reward()


def _built_in(name: str, fixed: Mapping[str, Any]) -> Function:
    find = partial(Function.find, "task.reward", f"{rewards.__name__}:{name}")
    return find(fixed=fixed, harmless=name in ("exact", "last_number", "first_word"))


def _form_of(function: Function) -> type[Scorer]:
    if function.module == rewards.__name__:
        return BuiltInScorer
    if "solution_str" in function.names:
        return VerlScorer
    is_batched = {"prompts", "completions", "completion_ids"}.intersection(function.names)
    return TrlScorer if is_batched and "completion" not in function.names else Scorer


def _as_score(result: Any) -> Score:
    if not (isinstance(result, Mapping) and "score" in result):
        return Score(_number(result))
    extras = {name: value for name, value in result.items() if name != "score"}
    return Score(_number(result["score"]), _numbers(extras))


def _number(result: Any) -> float:
    if not (isinstance(result, SupportsFloat) and math.isfinite(result)):
        raise ValueError(f"it returned {result!r:.80}, not a finite number")
    return float(result)


def _numbers(values: Mapping[Any, Any]) -> dict[str, float]:
    """Text and lists, such as the answer that a reward extracted, are left out."""
    numbers = {}
    for name, value in values.items():
        with suppress(TypeError, ValueError, OverflowError):
            numbers[str(name)] = _number(value)
    return numbers
