"""What a step counts: its rollouts, errors and retries, and how long the replicas were busy."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from fleet.packed import Packed
from fleet.runs.records import TRAIN_TAG
from fleet.types import ErrorKind


@dataclass
class Counts:
    rollouts: int = 0
    tokens: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    retried: Counter[str] = field(default_factory=Counter)

    def add(self, rollout: Packed) -> None:
        self.rollouts += 1
        self.tokens += rollout.tokens
        if rollout.error:
            self.errors[rollout.error.value] += 1

    def record(self) -> dict[str, Any]:
        return {
            "rollouts": self.rollouts,
            "tokens": self.tokens,
            "non_finite": self.errors[ErrorKind.NON_FINITE],
            "errors": dict(self.errors),
            "retried": dict(self.retried),
        }


@dataclass
class Tally:
    """One step's counts for one tag, in all and by replica."""

    total: Counts = field(default_factory=Counts)
    replicas: defaultdict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))

    def covering(self, replica: str | None) -> list[Counts]:
        return [self.total] if replica is None else [self.total, self.replicas[replica]]

    def record(self, replicas: set[str]) -> dict[str, Any]:
        names = sorted(replicas | self.replicas.keys(), key=lambda name: (len(name), name))
        by_replica = {name: self.replicas[name].record() for name in names}
        return {**self.total.record(), "replicas": by_replica}


class StepCounts:
    def __init__(self) -> None:
        self.began, self._cut_off = time.monotonic(), 0
        self.tallies = defaultdict[str, Tally](Tally)
        self.busy = defaultdict[str | None, float](float)
        """The seconds in which each replica had a request. None stands for any replica."""

    def add(self, rollout: Packed, tag: str) -> None:
        for counts in self.tallies[tag].covering(rollout.replica):
            counts.add(rollout)
        self._cut_off += tag == TRAIN_TAG and rollout.finish_reason == "length"

    def retry(self, replica: str, kind: str, tag: str) -> None:
        for counts in self.tallies[tag].covering(replica):
            counts.retried[kind] += 1

    def record(self, replicas: set[str]) -> dict[str, Any]:
        tallies = dict(self.tallies)
        train = tallies.pop(TRAIN_TAG, Tally()).record(replicas)
        tags = {tag: tally.record(replicas) for tag, tally in tallies.items()}
        return {**train, "cut_off": self._cut_off, "tags": tags}

    def times(self, replicas: set[str], others: Mapping[str, float]) -> dict[str, Any]:
        """A spell counts in the step in which it ends, so one may be longer than its step."""
        length = time.monotonic() - self.began
        record = {"seconds": {"step": length, "generate": self.busy.get(None, 0.0), **others}}
        busy = {name: self.busy.get(name, 0.0) for name in sorted(replicas)}
        if not any(busy.values()):
            return record
        train, slowest = self.tallies.get(TRAIN_TAG, Tally()), max(busy, key=busy.__getitem__)
        usage = {
            "served": sum(counts.rollouts > 0 for counts in train.replicas.values()),
            "idle": fmean(max(0.0, 1 - seconds / length) for seconds in busy.values()),
            "slowest": slowest,
            "slowest_seconds": busy[slowest],
            "median_seconds": median(busy.values()),
        }
        return {**record, "usage": usage}
