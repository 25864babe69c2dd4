"""Each recipe's gradient, against one worked out by hand from its paper."""

import math
from itertools import combinations
from statistics import pstdev

import pytest
import torch

from fleet import Rollout
from fleet.config import Train
from fleet.recipes.algorithm import ALGORITHMS, Algorithm, Example, Tokens, learning_rate

MAX_TOKENS = 10
REWARDS = [1.0, 1.0, 0.0, 0.0, 0.25]
RATIOS = [  # of each token. Some lie between GRPO's upper clip and DAPO's, and one past CISPO's
    [1.1, 1.25, 1.5, 6.0],
    [0.5, 1.0],
    [0.7, 0.9, 1.3],
    [2.0, 7.0],
    [0.9999],
]
TOKENS = sum(map(len, RATIOS))
CENTRED = [reward - 0.45 for reward in REWARDS]
SCALED = [value / pstdev(REWARDS) for value in CENTRED]


def gradient(name, ratios=RATIOS, gap=0.0, **settings):
    """Of the objective, by each token's logprob, and the number of tokens that were clipped."""
    algorithm = Algorithm.of(Train(algorithm=name, **settings))
    rollouts = (Rollout(prompt_ids=[1], token_ids=[2] * len(row)) for row in ratios)
    examples = list(map(Example, rollouts, advantages := algorithm.advantages(REWARDS)))
    of = torch.tensor([index for index, row in enumerate(ratios) for _ in row])
    old = torch.full([len(of)], -9.0)
    logprobs = (old + torch.tensor([r for row in ratios for r in row]).log()).requires_grad_()
    tokens = Tokens(logprobs, old, old - gap, torch.tensor(advantages)[of], of)
    losses, is_clipped = algorithm.losses(tokens, cap=2.0)
    (-losses * torch.tensor(algorithm.weights(examples, MAX_TOKENS))[of]).sum().backward()
    return logprobs.grad.tolist(), int(is_clipped.sum())


def spread(rows, advantages, divisor):
    return [a * value / divisor for row, a in zip(rows, advantages, strict=True) for value in row]


# d/dlogp of min(r A, clip(r) A) is r A, or 0 once r has passed the clip in the direction of A.
PPO = [[1.1, 0, 0, 0], [0.5, 1.0], [0, 0.9, 1.3], [2.0, 7.0], [0.9999]]
PAPERS = {
    # Shao et al. 2024, with the mean over tokens that 0.1.0 had.
    "grpo": (spread(PPO, SCALED, TOKENS), 4),
    # Liu et al. 2025: no division by the spread, and a constant for the length.
    "dr_grpo": (spread(PPO, CENTRED, len(RATIOS) * MAX_TOKENS), 4),
    # Yu et al. 2025: the upper clip is 1.28.
    "dapo": (spread([[1.1, 1.25, 0, 0], *PPO[1:]], SCALED, TOKENS), 3),
    # Zheng et al. 2025: s A / |y| for each token, where s is the geometric mean. The first
    # rollout's is 1.88 and is clipped. The third's is 0.936, and is clipped from below.
    "gspo": (
        spread(
            [[0] * 4, [0.5**0.5 / 2] * 2, [0] * 3, [14**0.5 / 2] * 2, [0.9999]], SCALED, len(RATIOS)
        ),
        7,
    ),
    # MiniMax 2025: min(r, 5) A, so that no token loses its gradient.
    "cispo": (
        spread([[1.1, 1.25, 1.5, 5.0], *RATIOS[1:3], [2.0, 5.0], [0.9999]], SCALED, TOKENS),
        2,
    ),
}


@pytest.mark.parametrize("name", PAPERS)
def test_the_gradient_is_that_of_the_paper(name):
    (found, clipped), (expected, count) = gradient(name), PAPERS[name]
    assert (found, clipped) == (pytest.approx(expected, rel=1e-4), count)


def test_no_recipe_could_pass_as_another_at_any_learning_rate():
    for (one, _), (other, _) in combinations(PAPERS.values(), 2):
        assert one != pytest.approx(other, rel=0.01)
    # Dr. GRPO differs from GRPO only between groups, so that takes two of them.
    sure, unsure = [0, 1], [0.4, 0.6]
    assert ALGORITHMS["grpo"].advantages(sure) == pytest.approx(
        ALGORITHMS["grpo"].advantages(unsure)
    )
    assert ALGORITHMS["dr_grpo"].advantages(unsure) == pytest.approx([-0.1, 0.1])


def test_the_clip_can_be_set():
    assert gradient("grpo", clip_high=0.28)[0] == pytest.approx(PAPERS["dapo"][0], rel=1e-4)
    assert gradient("grpo", clip_low=0.4)[1] == 3


@pytest.mark.parametrize("name", PAPERS)
def test_the_gap_to_the_engine_weighs_a_token_up_to_the_cap(name):
    for ratio, weight in (0.5, 0.5), (30, 2):
        expected = [weight * value for value in PAPERS[name][0]]
        assert gradient(name, gap=math.log(ratio))[0] == pytest.approx(expected, rel=1e-4)


def test_one_update_of_grpo_is_the_plain_policy_gradient():
    ones = [[1.0] * len(row) for row in RATIOS]
    assert gradient("grpo", ones) == (pytest.approx(spread(ones, SCALED, TOKENS)), 0)


@pytest.mark.parametrize("name", PAPERS)
def test_rewards_that_differ_only_by_rounding_have_no_advantage(name):
    single = torch.tensor(0.3).item()
    for usual, odd in (1, 1 + 1e-8), (0, 1e-8), (0.3, single), (0.3, 0.1 + 0.2), (1e4, 1e4 + 1e-3):
        assert ALGORITHMS[name].advantages([usual] * 3 + [odd]) == [0] * 4
    assert ALGORITHMS[name].advantages([1, 1.0001])[1] > 0


def test_dapos_penalty_grows_over_the_last_fifth():
    lengths = 1, 16_384, 17_408, 20_480
    assert [ALGORITHMS["dapo"].penalty(n, 20_480) for n in lengths] == [0, 0, 0.25, 1]
    assert ALGORITHMS["grpo"].penalty(20_480, 20_480) == 0
    assert Algorithm.of(Train(algorithm="dapo", overlong_share=0)).penalty(8, 8) == 0


@pytest.mark.parametrize(
    ("schedule", "after"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_the_rate_warms_up_and_then_follows_its_schedule(schedule, after):
    settings = Train(steps=6, warmup_steps=2, schedule=schedule, learning_rate=1)
    rates = [learning_rate(settings, step) for step in range(1, 7)]
    assert rates == pytest.approx([0.5, 1, *after], abs=1e-4)
