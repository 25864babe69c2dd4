"""The figures of the rewards that are logged in a step, for a trainer that logs none of its own."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from math import fsum

import msgspec

from fleet.runs.records import EVAL_TAG, TRAIN_TAG

LAG = 16  # steps by which a trainer may be behind its rollouts
PREFIXES = {TRAIN_TAG: "", EVAL_TAG: "eval_"}


class RewardRecord(msgspec.Struct, gc=False):
    id: str
    reward: float | None = None
    parts: dict[str, float | None] = {}
    advantage: float | None = None
    reward_error: str | None = None
    earlier_turns: list[str] = []
    logged_in: int | None = None


DECODER = msgspec.json.Decoder(RewardRecord)


class RewardFigures:
    def __init__(self) -> None:
        self._tags: deque[dict[int, str]] = deque(maxlen=LAG + 1)
        """For each of the latest steps, the tag of each call."""
        self._logged: defaultdict[str, dict[str, RewardRecord]] = defaultdict(dict)

    def begin_step(self) -> None:
        self._tags.appendleft({})
        self._logged.clear()

    def add_call(self, call: int, tag: str) -> None:
        if tag in PREFIXES:
            self._tags[0][call] = tag

    def add(self, lines: bytes) -> None:
        for record in DECODER.decode_lines(lines):
            call = int(record.id.split("-")[1])
            if tag := next((tags[call] for tags in self._tags if call in tags), None):
                self._logged[tag][record.id] = record

    def metrics(self) -> dict[str, float]:
        return {
            PREFIXES[tag] + name: value
            for tag, records in self._logged.items()
            for name, value in _figures(records, trained=tag == TRAIN_TAG)
        }


def _figures(records: Mapping[str, RewardRecord], *, trained: bool) -> Iterator[tuple[str, float]]:
    groups = defaultdict[str, list[RewardRecord]](list)
    for record in records.values():
        if record.reward is not None:  # the samples of one prompt differ in their ids' last part
            groups[[*record.earlier_turns, record.id][0].rpartition("-")[0]].append(record)
    if rewards := [record.reward or 0 for group in groups.values() for record in group]:
        yield "reward_mean", fsum(reward / len(rewards) for reward in rewards)
    if errors := sum(bool(record.reward_error) for record in records.values()):
        yield "reward_errors", errors
    if trained and (whole := [group for group in groups.values() if len(group) > 1]):
        yield "no_signal_fraction", sum(not _has_signal(group) for group in whole) / len(whole)


def _has_signal(group: list[RewardRecord]) -> bool:
    """A teacher gives advantages whatever the rewards are."""
    return len({one.reward for one in group}) > 1 or any(one.advantage for one in group)
