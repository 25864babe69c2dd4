"""On-policy distillation: a frozen pool scores what the policy wrote."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import anyio

from fleet.errors import ConfigError, FleetError, describe
from fleet.models.images import read_image
from fleet.models.prompts import PromptEncoder
from fleet.recipes.data.problems import Problem

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

    from fleet import Fleet
    from fleet.recipes.episodes import Episode

GROUPS_AT_ONCE = 256


class Teacher:
    def __init__(self, fleet: "Fleet", pool: str, vocabulary: int) -> None:
        self._fleet, self._pool, self._vocabulary = fleet, pool, vocabulary
        self._threads = anyio.CapacityLimiter(GROUPS_AT_ONCE)  # generating needs asyncio's own

    async def score(self, episodes: Sequence["Episode"]) -> None:
        """Give each episode its token advantages, or the reason why it has none."""
        scoring = partial(self._score, episodes)
        await anyio.to_thread.run_sync(scoring, abandon_on_cancel=True, limiter=self._threads)

    def _score(self, episodes: Sequence["Episode"]) -> None:
        for episode in episodes:  # the policy's embeddings may be padded further
            if (token := max(episode.rollout.token_ids)) >= self._vocabulary:
                episode.teacher_failure = f"token {token} is beyond the teacher's vocabulary"
        if not (known := [episode for episode in episodes if not episode.teacher_failure]):
            return
        sequences = [e.rollout.prompt_ids + e.rollout.token_ids for e in known]
        images = [episode.rollout.images for episode in known]
        try:
            scores = self._fleet.score(sequences, pool=self._pool, images=images)
        except (FleetError, ValueError) as error:
            for episode in known:
                episode.teacher_failure = describe(error)
            return
        for episode, logprobs in zip(known, scores, strict=True):
            rollout, given = episode.rollout, episode.given
            pairs = enumerate(
                zip(logprobs[-len(rollout.token_ids) :], rollout.logprobs, strict=True)
            )
            gaps = [0.0 if place in given else taught - own for place, (taught, own) in pairs]
            if all(map(math.isfinite, gaps)):
                episode.token_advantages = gaps
            else:
                episode.teacher_failure = "a logprob is not finite"


def check_vocabulary(pool: str, policy: "Tokenizer", teacher: "Tokenizer") -> None:
    """The teacher scores the policy's ids. It may have further tokens of its own."""
    if differing := policy.get_vocab().items() - teacher.get_vocab().items():
        token, number = min(differing, key=lambda pair: pair[1])
        raise ConfigError(
            f"pools.{pool}.model: a teacher needs the policy's vocabulary, but {len(differing):,} "
            f"token(s) differ. The first is {token!r}, which is {number} for the policy"
        )


def check_images(
    pool: str, problem: Problem, policy: PromptEncoder, teacher: PromptEncoder
) -> None:
    """The teacher's features must fill the very tokens that the policy's do."""
    if not (policy.vision and teacher.vision):
        raise ConfigError(f"pools.{pool}.model: it takes no images, and {problem.place} has some")
    image = read_image(problem.images[0].given)
    ours, theirs = (
        v.expand(v.processor.image_token, [image]) for v in (policy.vision, teacher.vision)
    )
    if ours != theirs:
        raise ConfigError(
            f"pools.{pool}.model: it makes other tokens of an image than the policy does "
            f"({len(theirs):,} against {len(ours):,}), so it cannot score the policy's rollouts"
        )
