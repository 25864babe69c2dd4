"""GRPO's arithmetic: rewards become advantages, and advantages become a loss."""

from collections.abc import Collection, Sequence
from statistics import mean, pstdev
from typing import TYPE_CHECKING, NamedTuple

from fleet import Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from fleet.recipes.episodes import Episode

ROUNDING = 1e-8  # rewards that differ by less are the same sum, added up in another order


class Example(NamedTuple):
    rollout: Rollout
    advantage: float
    given: Collection[int] = ()
    """The positions of the tokens that the model did not write, which the loss leaves out."""


def examples_of(group: Sequence["Episode"]) -> list[Example]:
    """A group is all the episodes of one prompt."""
    relative = advantages(rewards_of(group))
    return [Example(e.rollout, one, e.given) for e, one in zip(group, relative, strict=True)]


def rewards_of(episodes: Sequence["Episode"]) -> list[float]:
    """An episode without a reward gets 0, or the lowest of the others if that is less."""
    least = min([0.0, *(episode.reward for episode in episodes if episode.reward is not None)])
    return [least if episode.reward is None else episode.reward for episode in episodes]


def advantages(rewards: Sequence[float]) -> list[float]:
    if len(rewards) < 2 or (spread := pstdev(rewards)) < ROUNDING:
        return [0.0] * len(rewards)
    middle = mean(rewards)
    return [(reward - middle) / spread for reward in rewards]


def surrogate_loss(
    logprobs: "Tensor", sampled: "Tensor", advantages: "Tensor", cap: float
) -> "Tensor":
    """The policy gradient, with truncated importance sampling against the rollouts' logprobs.

    Each batch makes one update, so GRPO's ratio to the old policy is 1 and its clip never acts.
    """
    weights = (logprobs.detach() - sampled).exp().clamp(max=cap)
    return -(weights * advantages * logprobs).sum()
