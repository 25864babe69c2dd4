"""Runs an episode: the model's turns, the tools between them, and the reward."""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, SupportsFloat

from fleet import Fleet, Rollout, Sampling
from fleet.models.prompts import is_unfinished
from fleet.recipes import rewards
from fleet.recipes.data.problems import Message, Problem, opening
from fleet.recipes.functions import FunctionCall, Outcome
from fleet.recipes.rewards.replies import Replies
from fleet.recipes.task import LoadedTask
from fleet.recipes.tools import Dialogue, ToolCall

MAX_CALLS_PER_TURN = 64
MAX_RESULT_CHARS = 1 << 20
MALFORMED = 'a call is a JSON object with a "name" and "arguments", and then </tool_call>'
TOO_MANY = Outcome(failure=f"not run: a turn may make only {MAX_CALLS_PER_TURN} calls")


@dataclass
class Episode:
    rollout: Rollout
    """All turns joined. Its text, finish reason and error are those of the last turn."""
    given: set[int] = field(default_factory=set)
    """The positions in `token_ids` of what the model did not write."""
    turns: int = 1
    tool_errors: int = 0
    reward: float | None = None
    """None if the rollout or its reward failed."""
    reward_failure: str | None = None

    def extend(self, bridge: list[int], turn: Rollout) -> None:
        before, self.turns = self.rollout, self.turns + 1
        self.given.update(range(len(before.token_ids), len(before.token_ids) + len(bridge)))
        filler = before.weight_versions[-1:] * len(bridge)
        self.rollout = replace(
            turn,
            prompt_ids=before.prompt_ids,
            token_ids=before.token_ids + bridge + turn.token_ids,
            logprobs=before.logprobs + [0.0] * len(bridge) + turn.logprobs,
            weight_versions=before.weight_versions + filler + turn.weight_versions,
        )


@dataclass(frozen=True)
class EpisodeRunner:
    fleet: Fleet
    task: LoadedTask
    execute: Callable[[FunctionCall], Awaitable[Outcome]]
    pool: str | None = None
    dialogue: Dialogue | None = None
    """None unless the task has tools."""
    max_model_len: float = math.inf
    replies: Replies | None = None

    async def run(self, problems: Sequence[Problem], sampling: Sampling, tag: str) -> list[Episode]:
        """In the order of the problems. Each runs by itself, so a slow tool holds up no other."""
        prompts: list[Any] = [opening(problem, self.task.settings) for problem in problems]
        if self.dialogue:
            prompts = list(map(self.dialogue.begin, prompts))
        running: dict[int, asyncio.Task[Episode]] = {}
        try:
            stream = self.fleet.stream(prompts, sampling, pool=self.pool, tag=tag)
            async with aclosing(stream):
                async for place, first in stream:
                    rest = self._finish(problems[place // sampling.n], first, sampling, tag)
                    running[place] = asyncio.create_task(rest)
            return await asyncio.gather(*(running[place] for place in sorted(running)))
        finally:
            for unfinished in running.values():
                unfinished.cancel()

    async def _finish(
        self, problem: Problem, turn: Rollout, sampling: Sampling, tag: str
    ) -> Episode:
        episode, begun = Episode(turn), opening(problem, self.task.settings)
        messages = [{"role": "user", "content": begun}] if isinstance(begun, str) else begun
        while not turn.error:
            prefill = messages.pop()["content"] if is_unfinished(messages) else ""
            messages.append({"role": "assistant", "content": prefill + turn.text})
            if not (bridge := await self._use_tools(episode, turn, messages)):
                await self._score(episode, turn, problem, messages)
                break
            prompt = turn.prompt_ids + turn.token_ids + bridge
            stream = self.fleet.stream([prompt], replace(sampling, n=1), pool=self.pool, tag=tag)
            (turn,) = [rollout async for _, rollout in stream]
            episode.extend(bridge, turn)
        return episode

    async def _use_tools(
        self, episode: Episode, turn: Rollout, messages: list[Message]
    ) -> list[int] | None:
        """The tokens that lead to the next turn, if there is to be one."""
        if not (self.dialogue and (calls := self.dialogue.calls(turn.token_ids))):
            return None
        if turn.finish_reason != "stop" or episode.turns >= self.task.settings.max_turns:
            episode.tool_errors += len(calls)  # none runs, since no turn could use its result
            return None
        outcomes = [await self._call(call) for call in calls[:MAX_CALLS_PER_TURN]]
        outcomes += [TOO_MANY] * len(calls[MAX_CALLS_PER_TURN:])
        episode.tool_errors += sum(outcome.failure is not None for outcome in outcomes)
        results = [_as_result(f"error: {o.failure}") if o.failure else o.value for o in outcomes]
        bridge = self.dialogue.bridge(turn.token_ids[-1], results)
        if len(turn.prompt_ids) + len(turn.token_ids) + len(bridge) >= self.max_model_len:
            return None
        messages += ({"role": "tool", "content": result} for result in results)
        return bridge

    async def _call(self, call: ToolCall | None) -> Outcome:
        if call is None:
            return Outcome(failure=MALFORMED)
        if (tool := self.task.tools.get(call.name)) is None:
            return Outcome(failure=f"no tool is named {call.name!r}")
        return await self.execute(FunctionCall(tool, call.arguments, _as_result))

    async def _score(
        self, episode: Episode, turn: Rollout, problem: Problem, messages: list[Message]
    ) -> None:
        offered = {**problem.row, "prompt": problem.prompt, "answer": problem.answer}
        offered |= {"row": problem.row, "completion": turn.text, "messages": messages}
        reward = self.task.reward
        if self.replies and reward.module == rewards.__name__:
            offered["completion"] = self.replies.of(turn)
        call = FunctionCall(reward, reward.choose(offered), _as_reward)
        episode.reward, episode.reward_failure = await self.execute(call)


def _as_reward(result: Any) -> float:
    if not (isinstance(result, SupportsFloat) and math.isfinite(result)):
        raise ValueError(f"it returned {result!r:.80}, not a finite number")
    return float(result)


def _as_result(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    if len(text) > MAX_RESULT_CHARS:
        text = f"{text[:MAX_RESULT_CHARS]}\n[cut off, of {len(text):,} characters]"
    return text.encode(errors="replace").decode()  # no half of a surrogate pair
