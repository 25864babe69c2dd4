"""The canary: a few greedy tokens through the ordinary serving path, and how far two differ."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

# Open-ended, so that the likeliest tokens are not certain ones, which any weights would agree on.
PROMPTS = (
    "Yesterday, my neighbour",
    "The main reason is that",
    "def load(path):\n    ",
    "12 + 7 = 19, and 8 +",
    "Il y avait une fois",
    "Q: Why is the sky blue?\nA:",
    "In 1969, the",
    "Ingredients: flour,",
)
TOKENS = 4  # one from the prefill, and the rest from decoding
COMPARED = 5
USUAL_NOISE = 0.1
"""The profiles' tolerances are for weights whose logprobs move by no more under rounding."""
WIDEST_GAP = 4.0
"""No tolerance grows past this, however noisy the weights. Unrelated ones lie further apart."""
SAME = 0.01
"""The gap allowed between two loads of the same weights, on an engine that repeats itself."""
UNMOVED = "loading other weights did not change its output"

Scores = Mapping[tuple[int, ...], Sequence[float]]
"""The trainer's logprobs for each sequence, as `Fleet.score` gives them."""


@dataclass(frozen=True)
class Sample:
    prompt_ids: list[int]
    token_ids: list[int]
    candidates: list[dict[int, float]]
    """At each position, the logprobs of the likeliest tokens."""
    versions: list[int]
    flagged: bool = False
    """Whether the engine ended it in an error."""

    @property
    def sequence(self) -> tuple[int, ...]:
        return (*self.prompt_ids, *self.token_ids)

    @property
    def logprobs(self) -> list[float]:
        return [at[token] for at, token in zip(self.candidates, self.token_ids, strict=True)]


Probe = Sequence[Sample]


def defect(probe: Probe, version: int) -> str | None:
    """What is wrong with a probe taken alone."""
    if any(s.flagged or not all(map(math.isfinite, s.logprobs)) for s in probe):
        return "its output is not finite"
    if (labels := {label for sample in probe for label in sample.versions}) != {version}:
        return f"its tokens are labelled {sorted(labels)}"
    return None


def gap_to_trainer(probe: Probe, scores: Scores) -> float:
    """A sequence that the trainer has not scored counts as infinitely far."""
    unknown = [math.inf] * TOKENS
    return _typical(_differences(s.logprobs, scores.get(s.sequence, unknown)) for s in probe)


def trainer_noise(probe: Probe, scores: Scores, jittered: Scores) -> float:
    """How far the trainer lies from itself on these tokens, when it rounds differently."""
    return _typical(
        _differences(scores[s.sequence][-len(s.token_ids) :], jittered[s.sequence]) for s in probe
    )


def gap_between(first: Probe, second: Probe) -> float:
    pairs = zip(first, second, strict=True)  # a very short max_model_len cuts some prompts
    return _typical(_gaps(a, b) for a, b in pairs if a.prompt_ids == b.prompt_ids)


def identical(first: Probe, second: Probe) -> bool:
    """Rounding spreads almost any change in the weights to some of these logprobs."""
    return [sample.candidates for sample in first] == [sample.candidates for sample in second]


def reload_fault(cold: Probe, scrambled: Probe, restored: Probe, limit: float) -> str | None:
    """What is wrong with an engine that loaded scrambled weights, and then its checkpoint again."""
    if gap_between(scrambled, cold) <= SAME:
        return UNMOVED
    if found := defect(restored, 0):
        return f"with the checkpoint loaded again, {found}"
    if (gap := gap_between(restored, cold)) > limit:
        return (
            f"with the checkpoint loaded again, its logprobs are {gap:.3g} from its cold start, "
            f"and {limit:.3g} is allowed"
        )
    return None


def _differences(sampled: Sequence[float], whole: Sequence[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(sampled, whole[-len(sampled) :], strict=True)]


def _gaps(first: Sample, second: Sample) -> list[float]:
    """Up to the first token on which they part: a near tie may do that to sound replicas."""
    gaps = []
    for a, b, *tokens in zip(
        first.candidates, second.candidates, first.token_ids, second.token_ids, strict=False
    ):
        likeliest = {t for at in (a, b) for t in sorted(at, key=at.__getitem__)[-COMPARED:]}
        floors = min(a.values()), min(b.values())  # a token that is not listed lies below these
        gaps.append(median(abs(a.get(t, floors[0]) - b.get(t, floors[1])) for t in likeliest))
        if tokens[0] != tokens[1]:
            break
    return gaps


def _typical(gaps: Iterable[list[float]]) -> float:
    """The worse of the gaps in prefill and in decode, which run different kernels.

    Each is a median, since rounding alone can send a token to another expert.
    """
    samples = list(gaps)
    phases = [sample[0] for sample in samples], [gap for sample in samples for gap in sample[1:]]
    return max((median(phase) for phase in phases if phase), default=0.0)
