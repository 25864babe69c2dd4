"""Runs an episode: the model's turns, the tools between them, and the reward."""

import asyncio
import json
import math
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from fleet import Fleet, Rollout, Sampling
from fleet.models.dialogue import UNKNOWN, Dialogue
from fleet.models.messages import Message
from fleet.models.prompts import is_unfinished
from fleet.models.responses import ToolCall
from fleet.recipes.data.problems import Problem, opening
from fleet.recipes.functions import FunctionCall, Outcome
from fleet.recipes.rewards.replies import Replies
from fleet.recipes.scoring import Execute, Progress, score
from fleet.recipes.task import LoadedTask
from fleet.recipes.teacher import Teacher
from fleet.types import MAX_LABEL_CHARS

MAX_CALLS_PER_TURN = 64
MAX_RESULT_CHARS = 1 << 20
MALFORMED = "the call is malformed. Write it as {}"
TOO_MANY = Outcome(failure=f"not run: a turn may make only {MAX_CALLS_PER_TURN} calls")


@dataclass(eq=False)
class Episode:
    turns: list[Rollout]
    """Each one's prompt is the previous turn, with its prompt, and then the tools' results."""
    messages: list[Message] = field(default_factory=list)
    """The whole conversation."""
    completion: list[Message] = field(default_factory=list)
    """The part of it that the prompt did not hold."""
    reply: str = ""
    """The last turn, as the built-in rewards read it."""
    tool_errors: int = 0
    reward: float | None = None
    """None if the rollout or its reward failed, or if no reward applies."""
    parts: dict[str, float] = field(default_factory=dict)
    reward_failure: str | None = None
    token_advantages: list[float] = field(default_factory=list)
    """If a teacher scored it: its logprob less the sampled one, or 0 for a token that was given."""
    teacher_failure: str | None = None
    ended: float = 0
    """When its last turn came, by the monotonic clock."""

    @cached_property
    def rollout(self) -> Rollout:
        """All turns joined. Its id, text, finish reason and error are those of the last."""
        joined = self.turns[0]
        for turn in self.turns[1:]:
            bridge = turn.prompt_ids[len(joined.prompt_ids) + len(joined.token_ids) :]
            filler = joined.weight_versions[-1:] * len(bridge)
            joined = replace(
                turn,
                prompt_ids=joined.prompt_ids,
                token_ids=joined.token_ids + bridge + turn.token_ids,
                logprobs=joined.logprobs + [0.0] * len(bridge) + turn.logprobs,
                weight_versions=joined.weight_versions + filler + turn.weight_versions,
            )
        return joined

    @property
    def given(self) -> set[int]:
        """The positions in `rollout.token_ids` of what the model did not write."""
        start = len(self.turns[0].prompt_ids)
        return {
            place - start
            for before, turn in pairwise(self.turns)
            for place in range(len(before.prompt_ids) + len(before.token_ids), len(turn.prompt_ids))
        }

    @property
    def is_unscored(self) -> bool:
        """Whether nothing failed, and no reward applies to it."""
        return self.reward is None and not (self.reward_failure or self.rollout.error)

    @property
    def written(self) -> int:
        return sum(len(turn.token_ids) for turn in self.turns)


Group = list[Episode]
"""The episodes of one problem."""


@dataclass(frozen=True)
class EpisodeRunner:
    fleet: Fleet
    task: LoadedTask
    execute: Execute
    pool: str | None = None
    dialogue: Dialogue | None = None
    """None unless the task has tools."""
    max_model_len: float = math.inf
    replies: Replies | None = None
    teacher: Teacher | None = None

    async def run(
        self, problems: Sequence[Problem], sampling: Sampling, tag: str, at: Progress
    ) -> list[Group]:
        """In the order of the problems. Each runs by itself, so a slow tool holds up no other."""
        prompts = await asyncio.to_thread(list, map(self._prompt, problems))
        begun: defaultdict[int, dict[int, asyncio.Task[Episode]]] = defaultdict(dict)
        groups: dict[int, asyncio.Task[Group]] = {}
        try:
            stream = self._stream(prompts, problems, sampling, tag)
            async with aclosing(stream):
                async for place, first in stream:
                    index = place // sampling.n
                    problem, group = problems[index], begun[index]
                    group[place] = asyncio.create_task(self._finish(problem, first, sampling, tag))
                    if len(group) == sampling.n:
                        episodes = [group[place] for place in sorted(group)]
                        groups[index] = asyncio.create_task(self._score(problem, episodes, at))
            return await asyncio.gather(*(groups[index] for index in sorted(groups)))
        finally:
            for task in (*groups.values(), *(t for one in begun.values() for t in one.values())):
                task.cancel()

    def _prompt(self, problem: Problem) -> Any:
        prompt: Any = opening(problem, self.task.settings)
        try:
            return self.dialogue.begin(prompt) if self.dialogue else prompt
        except ValueError:
            if not problem.images:
                raise
            return prompt  # an image is gone or damaged. The fleet refuses it too, and counts that

    def _stream(
        self,
        prompts: list[Any],
        problems: Sequence[Problem],
        sampling: Sampling,
        tag: str,
        **more: Any,
    ) -> AsyncGenerator[tuple[int, Rollout]]:
        labels = [problem.place[-MAX_LABEL_CHARS:] for problem in problems]
        return self.fleet.stream(prompts, sampling, pool=self.pool, tag=tag, labels=labels, **more)

    async def _finish(
        self, problem: Problem, turn: Rollout, sampling: Sampling, tag: str
    ) -> Episode:
        episode = Episode([])
        while True:
            if sampling.stop and not turn.error:  # whose own text ends before the stop string
                text = self.fleet.tokenizer.decode(turn.token_ids, skip_special_tokens=True)
                turn = replace(turn, text=text)
            episode.turns.append(turn)
            episode.ended = time.monotonic()
            if turn.error:
                return episode
            episode.completion.append({"role": "assistant", "content": turn.text})
            if not (bridge := await self._use_tools(episode, turn, episode.completion)):
                break
            prompt = turn.prompt_ids + turn.token_ids + bridge
            stream = self._stream(
                [prompt], [problem], replace(sampling, n=1), tag, images=[turn.images]
            )
            (turn,) = [rollout async for _, rollout in stream]
        begun = opening(problem.with_contents(turn.images), self.task.settings)
        messages = [{"role": "user", "content": begun}] if isinstance(begun, str) else begun
        prefill = messages.pop()["content"] if is_unfinished(messages) else ""
        first, *rest = episode.completion
        episode.messages = [*messages, first | {"content": prefill + first["content"]}, *rest]
        episode.reply = self.replies.of(turn) if self.replies else turn.text
        return episode

    async def _score(
        self, problem: Problem, episodes: list[asyncio.Task[Episode]], at: Progress
    ) -> Group:
        group = await asyncio.gather(*episodes)
        if sound := [episode for episode in group if not episode.rollout.error]:
            problem = problem.with_contents(sound[0].rollout.images)
            teaching = [self.teacher.score(sound)] if self.teacher else []
            await asyncio.gather(
                score(self.task.scorers, problem, sound, self.execute, at), *teaching
            )
        return group

    async def _use_tools(
        self, episode: Episode, turn: Rollout, messages: list[Message]
    ) -> list[int] | None:
        """The tokens that lead to the next turn, if there is to be one."""
        if not (self.dialogue and (calls := self.dialogue.calls(turn))):
            return None
        if well_formed := [call.as_dict() for call in calls if call]:
            messages[-1]["tool_calls"] = well_formed
        if turn.finish_reason != "stop" or len(episode.turns) >= self.task.settings.max_turns:
            episode.tool_errors += len(calls)  # none runs, since no turn could use its result
            return None
        malformed = Outcome(failure=MALFORMED.format(self.dialogue.example))
        outcomes = [await self._call(c) if c else malformed for c in calls[:MAX_CALLS_PER_TURN]]
        outcomes += [TOO_MANY] * len(calls[MAX_CALLS_PER_TURN:])
        episode.tool_errors += sum(outcome.failure is not None for outcome in outcomes)
        results = list(map(_tool_message, calls, outcomes))
        bridge = self.dialogue.bridge(turn.token_ids[-1], results)
        if len(turn.prompt_ids) + len(turn.token_ids) + len(bridge) >= self.max_model_len:
            return None
        messages += results
        return bridge

    async def _call(self, call: ToolCall) -> Outcome:
        if (tool := self.task.tools.get(call.name)) is None:
            return Outcome(failure=f"no tool is named {call.name!r}")
        return await self.execute(FunctionCall(tool, call.arguments, _as_result))


def trainable(episodes: Iterable[Episode]) -> list[Episode]:
    """An episode whose reward failed is still trained on, but one whose rollout failed is not."""
    return [e for e in episodes if not (e.rollout.error or e.is_unscored)]


def rewards_of(episodes: Sequence[Episode]) -> list[float]:
    """An episode without a reward gets 0, or the lowest of the others if that is less."""
    least = min([0.0, *(episode.reward for episode in episodes if episode.reward is not None)])
    return [least if episode.reward is None else episode.reward for episode in episodes]


def _tool_message(call: ToolCall | None, outcome: Outcome) -> Message:
    content = _as_result(f"error: {outcome.failure}") if outcome.failure else outcome.value
    return {"role": "tool", "name": call.name if call else UNKNOWN, "content": content}


def _as_result(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > MAX_RESULT_CHARS:
        text = f"{text[:MAX_RESULT_CHARS]}\n[cut off, of {len(text):,} characters]"
    return text.encode(errors="replace").decode()  # no half of a surrogate pair
