"""The canary: a few greedy tokens through the ordinary serving path, and how far two differ."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

from PIL import Image, ImageDraw

from fleet.models.images import read_image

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
IMAGE_PROMPTS = ("The picture shows", " On the left, a", "\nColours:")
"""Each follows the same image, for a model that takes one."""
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
"""The trainer's logprobs for each sequence, as `Fleet.score` gives them.

They are empty for a sequence with the image, if the trainer cannot see it.
"""


@dataclass(frozen=True)
class Sample:
    prompt_ids: list[int]
    token_ids: list[int]
    candidates: list[dict[int, float]]
    """At each position, the logprobs of the likeliest tokens."""
    versions: list[int]
    flagged: bool = False
    """Whether the engine ended it in an error."""
    has_image: bool = False

    @property
    def sequence(self) -> tuple[int, ...]:
        return (*self.prompt_ids, *self.token_ids)

    @property
    def logprobs(self) -> list[float]:
        return [at[token] for at, token in zip(self.candidates, self.token_ids, strict=True)]


Probe = Sequence[Sample]


@cache
def image() -> bytes:
    """The same at every version, so that features which outlived a reload would show."""
    picture = Image.new("RGB", (224, 224), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 150, 224, 224), fill="green")
    draw.rectangle((30, 90, 100, 170), fill="red")
    draw.rectangle((150, 20, 200, 70), fill="yellow")
    return read_image(picture)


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
    scored = ((sample, scores.get(sample.sequence, unknown)) for sample in probe)
    return _typical((s, _differences(s.logprobs, theirs)) for s, theirs in scored if theirs)


def trainer_noise(probe: Probe, scores: Scores, jittered: Scores) -> float:
    """How far the trainer lies from itself on these tokens, when it rounds differently."""
    return _typical(
        (s, _differences(scores[s.sequence][-len(s.token_ids) :], jittered[s.sequence]))
        for s in probe
        if scores[s.sequence]
    )


def gap_between(first: Probe, second: Probe) -> float:
    pairs = zip(first, second, strict=False)  # a very short max_model_len cuts or drops some
    return _typical((a, _gaps(a, b)) for a, b in pairs if a.prompt_ids == b.prompt_ids)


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


def _typical(gaps: Iterable[tuple[Sample, list[float]]]) -> float:
    """The worst of the gaps in prefill and in decode, which run different kernels, and on images.

    Each is a median, since rounding alone can send a token to another expert.
    """
    prefill, decode, on_images = phases = list[float](), list[float](), list[float]()
    for sample, own in gaps:
        if sample.has_image:
            on_images += own
        else:
            prefill += own[:1]
            decode += own[1:]
    return max((median(phase) for phase in phases if phase), default=0.0)
