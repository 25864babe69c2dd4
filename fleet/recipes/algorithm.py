"""The recipes' arithmetic: rewards become advantages, and advantages become a loss."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from statistics import mean, pstdev
from typing import TYPE_CHECKING, Literal, NamedTuple

from fleet import Rollout

if TYPE_CHECKING:
    from torch import Tensor

    from fleet.config import Train

ROUNDING = 1e-6  # rewards that differ by less are the same number, as FP32 or another sum has it


class Example(NamedTuple):
    rollout: Rollout
    advantage: float
    given: Collection[int] = ()
    """The positions of the tokens that the model did not write, which the loss leaves out."""
    token_advantages: Sequence[float] = ()
    """One for each of the rollout's tokens, added to `advantage`. Only distillation has them."""

    @property
    def written(self) -> int:
        return len(self.rollout.token_ids) - len(self.given)


class Tokens(NamedTuple):
    """What the model wrote in some whole rollouts. Each tensor has one entry for each token."""

    logprobs: "Tensor"
    old: "Tensor"
    """The trainer's logprobs before its first update on this batch."""
    sampled: "Tensor"
    """The engine's logprobs."""
    advantages: "Tensor"
    rollouts: "Tensor"
    """The index of the rollout that it belongs to."""


Objective = Callable[[Tokens, float, float], tuple["Tensor", "Tensor"]]
"""Given the bounds on the ratio: what to maximize for each token, and whether it was clipped."""


def ppo(tokens: Tokens, low: float, high: float) -> tuple["Tensor", "Tensor"]:
    return _clipped((tokens.logprobs - tokens.old).exp(), tokens.advantages, low, high)


def gspo(tokens: Tokens, low: float, high: float) -> tuple["Tensor", "Tensor"]:
    """Each token has its rollout's ratio, the geometric mean. This is the paper's GSPO-token."""
    fixed, rollouts = tokens.logprobs.detach(), tokens.rollouts
    means = rollouts.bincount((fixed - tokens.old).double()) / rollouts.bincount()
    ratios = (means[rollouts].float() + (tokens.logprobs - fixed)).exp()
    return _clipped(ratios, tokens.advantages, low, high)


def cispo(tokens: Tokens, low: float, high: float) -> tuple["Tensor", "Tensor"]:
    """It clips a token's weight, so a clipped token still has a gradient."""
    ratios = (tokens.logprobs.detach() - tokens.old).exp()
    weights = ratios.clamp(low, high)
    return weights * tokens.advantages * tokens.logprobs, weights != ratios


def _clipped(
    ratios: "Tensor", advantages: "Tensor", low: float, high: float
) -> tuple["Tensor", "Tensor"]:
    free, bounded = ratios * advantages, ratios.clamp(low, high) * advantages
    return bounded.where(is_clipped := bounded < free, free), is_clipped


@dataclass(frozen=True)
class Algorithm:
    objective: Objective
    clip_low: float
    clip_high: float
    """The ratio is held between 1 - `clip_low` and 1 + `clip_high`."""
    mean_over: Literal["tokens", "rollouts", "max_tokens"] = "tokens"
    divides_by_spread: bool = True
    rounds: int = 1
    """Above 1, groups without signal are dropped, and a step samples this often to replace them."""
    overlong_share: float = 0
    """The last part of a reply's room, over which its penalty grows from 0 to 1."""
    has_teacher: bool = False
    """Whether each token's advantage comes from a teacher, and no reward is trained on."""

    @staticmethod
    def of(settings: "Train") -> "Algorithm":
        tuned = {key: getattr(settings, key) for key in ("clip_low", "clip_high", "overlong_share")}
        given = {key: value for key, value in tuned.items() if value is not None}
        return replace(ALGORITHMS[settings.algorithm], **given)

    def penalty(self, length: int, room: float) -> float:
        buffer = self.overlong_share * room
        return max(0.0, 1 - (room - length) / buffer) if buffer else 0.0

    def advantages(self, rewards: Sequence[float]) -> list[float]:
        """Of one group, which is all the rollouts of one prompt."""
        if not has_signal(rewards):
            return [0.0] * len(rewards)
        middle, spread = mean(rewards), pstdev(rewards) if self.divides_by_spread else 1
        return [(reward - middle) / spread for reward in rewards]

    def weights(self, examples: Sequence[Example], max_tokens: int) -> list[float]:
        """For each example of an update, how much each of its tokens counts in the loss."""
        if self.mean_over == "rollouts":
            return [1 / (len(examples) * example.written) for example in examples]
        if self.mean_over == "max_tokens":
            return [1 / (len(examples) * max_tokens)] * len(examples)
        return [1 / sum(example.written for example in examples)] * len(examples)

    def losses(self, tokens: Tokens, cap: float) -> tuple["Tensor", "Tensor"]:
        """Each token's loss, and whether it was clipped.

        Truncated importance sampling corrects for the gap between the engine and the trainer.
        """
        gains, is_clipped = self.objective(tokens, 1 - self.clip_low, 1 + self.clip_high)
        return -(tokens.old - tokens.sampled).exp().clamp(max=cap) * gains, is_clipped


ALGORITHMS = {
    "grpo": Algorithm(ppo, 0.2, 0.2),
    "dr_grpo": Algorithm(ppo, 0.2, 0.2, mean_over="max_tokens", divides_by_spread=False),
    "dapo": Algorithm(ppo, 0.2, 0.28, rounds=10, overlong_share=0.2),
    "gspo": Algorithm(gspo, 3e-4, 4e-4, mean_over="rollouts"),
    "cispo": Algorithm(cispo, 1.0, 4.0),
    "distill": Algorithm(ppo, 0.2, 0.2, has_teacher=True),
}


def has_signal(rewards: Sequence[float]) -> bool:
    low, high = min(rewards, default=0), max(rewards, default=0)
    return not math.isclose(low, high, rel_tol=ROUNDING, abs_tol=ROUNDING)


def divergence(logprobs: "Tensor", others: "Tensor") -> "Tensor":
    """The k3 estimator of KL(p || q), from the logprobs under p and q of tokens that p sampled."""
    log_ratio = (others - logprobs).clamp(max=20)  # one token must not overflow a gradient
    return log_ratio.expm1() - log_ratio


def learning_rate(settings: "Train", step: int) -> float:
    """Steps count from 1. A decay would reach 0 one step after the last."""
    warmup = settings.warmup_steps
    if step <= warmup:
        return settings.learning_rate * step / warmup
    done = (step - warmup - 1) / max(1, settings.steps - warmup)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.learning_rate * left[settings.schedule]
