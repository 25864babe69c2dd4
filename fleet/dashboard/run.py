"""What is known of one run. An update reads only what was appended."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

import msgspec

from fleet.dashboard import records
from fleet.dashboard.records import Counts, EventRecord, Replica, Row, StepRecord, Tagged
from fleet.runs.records import EVAL_TAG, EVENTS, OPEN_STEP, STATUS, STEPS, TRAIN_TAG
from fleet.runs.trends import Trends, with_cut_off

SILENT_AFTER_SECONDS = 60  # many heartbeats, and room for two machines' clocks to differ
COPIED = ("step", "time", "rollouts", "tokens", "errors", "retried", "metrics", "seconds", "usage")
REWARD_ERRORS = {TRAIN_TAG: "reward_errors", EVAL_TAG: "eval_reward_errors"}
STATES = {
    "replica_started": "stale",
    "replica_restarting": "starting",
    **{f"replica_{s}": s for s in ("quarantined", "stale", "draining", "failed", "removed")},
}


class Run:
    """Hold `lock` from `update` until you are done with its figures."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.lock = folder.resolve(), threading.Lock()
        self._open_damage: list[str] = []
        self._forget()

    def _forget(self) -> None:
        self.epoch = str(time.time_ns())
        """Changes when the directory is read afresh, so that an open page fetches it all again."""
        self.rows: list[Row] = []
        """The steps that have ended."""
        self.open_step: Row | None = None
        """The step in progress. The figures below include it."""
        self.failing: list[records.Failure] = []
        self.non_finite: list[Row] = []
        """The steps in which the trainer logged NaN or infinity."""
        self.tagged: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """For each tag but `train`, its errors by kind."""
        self.incidents: list[records.Incident] = []
        self.replicas: dict[str, Replica] = {}
        self.totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.trends = Trends()
        self.checked: defaultdict[int, list[int]] = defaultdict(list)
        """By step, where in the file of events those about its checks begin."""
        self.version, self.opened, self.reported = 0, 0.0, 0.0
        self.started: EventRecord | None = None
        """The latest start's `run_opened`."""
        self.failure: str | None = None
        """What halted the run since then."""
        self._closed: EventRecord | None = None
        self._unsettled: list[EventRecord] = []
        """The last `verified` and `published` events. The replicas do not show them yet."""
        self._published: tuple[bytes, frozenset[str]] = b"", frozenset()
        """The last list of replicas that were published to, as it was written and decoded."""
        self._reloaded: defaultdict[int, list[frozenset[str]]] = defaultdict(list)
        self._canary: defaultdict[int, dict[str, float]] = defaultdict(dict)
        self._last_added: StepRecord | None = None
        self._rollouts = defaultdict[str, int](int)
        self._counted = records.JsonlReader(records.decode_step)
        self._steps = records.JsonlReader(records.decode_step)
        self._events = records.JsonlReader(records.decode_event)

    def file(self, *parts: str) -> Path | None:
        """None unless it exists, and lies inside the run directory once links are followed."""
        path = self.folder.joinpath(*parts).resolve()
        return path if path.is_relative_to(self.folder) and path.is_file() else None

    def update(self) -> None:
        steps, events = self.file(STEPS), self.file(EVENTS)
        if self._steps.is_replaced(steps) or self._events.is_replaced(events):
            self._forget()
        unended = self._read_open_step()  # first, so that no step before it can be missed
        end = steps.stat().st_size if steps else 0  # first, so that no step is ahead of its events
        for event in self._events.read(events):
            self._add_event(event)
        self._settle()
        self._drop_open_step()
        for step in self._steps.read(steps, end):
            self.rows.append(self._add_step(step))
            self.trends.add(step.step, with_cut_off(step.metrics, step.cut_off, step.rollouts))
            self._reloaded.pop(step.step, None)
        if unended and unended.step > (self.rows[-1].step if self.rows else 0):
            self.open_step = self._add_step(unended)
        self._add_status()

    def count_by_replica(self) -> None:
        """After `update`. It takes longer than that, so the first view goes without."""
        totals = self._rollouts
        for step in self._counted.read(self.file(STEPS), self._steps.offset):
            for name, served in step.served().items():
                totals[name] += served.rollouts
        unended = self._last_added.served() if self.open_step and self._last_added else {}
        for name, replica in self.replicas.items():
            replica.rollouts = totals[name] + unended.get(name, records.Served()).rollouts

    @property
    def latest(self) -> Row | None:
        return self.open_step or (self.rows[-1] if self.rows else None)

    @property
    def state(self) -> str:
        if self._closed:
            return "finished"
        return "silent" if time.time() - self.reported > SILENT_AFTER_SECONDS else "running"

    @property
    def ending(self) -> str | None:
        """None while it runs. 0.1.0 recorded no interruption, so its runs are only `closed`."""
        if (state := self.state) == "running":
            return None
        if self.failure:
            return "crashed"
        endings = {True: "interrupted", False: "finished", None: "closed"}
        return endings[self._closed.interrupted] if self._closed else state

    @property
    def damage(self) -> list[str]:
        return self._steps.damage + self._events.damage + self._open_damage

    def _known(self, names: Collection[str]) -> dict[str, Replica]:
        """Add any of these replicas that are new, and return all."""
        if not all(map(self.replicas.__contains__, names)):
            self.replicas |= {name: Replica(name) for name in names if name not in self.replicas}
        return self.replicas

    def _replica(self, name: str) -> Replica:
        """Up to date, for an event to change."""
        self._settle()
        return self._known([name])[name]

    def _read_open_step(self) -> StepRecord | None:
        self._open_damage = []
        try:
            file = self.file(OPEN_STEP)
            return msgspec.json.decode(file.read_bytes(), type=StepRecord) if file else None
        except FileNotFoundError:  # it has just ended
            return None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self._open_damage = [f"{OPEN_STEP}: {error}"]
            return None

    def _drop_open_step(self) -> None:
        if self.open_step and (step := self._last_added):
            self.open_step = None
            self._count(step, -1)
            for found in (self.failing, self.non_finite):
                while found and found[-1].step == step.step:
                    found.pop()

    def _add_step(self, step: StepRecord) -> Row:
        for tag, metric in REWARD_ERRORS.items():  # only the trainer knows of these
            if unrewarded := round(step.metrics.get(metric) or 0):
                counts = step if tag == TRAIN_TAG else step.tags.setdefault(tag, Tagged())
                counts.errors["reward_error"] = unrewarded
        everyone = step.usage and step.usage.served == len(self.replicas)
        if everyone and not (step.errors or step.tags):  # as in most steps
            trained, by_replica = {}, {}
            served: Collection[str] = self.replicas
        else:
            self._known(by_replica := _under_any_tag(trained := step.by_replica(), step.tags))
            served = {name for name, counts in by_replica.items() if counts.rollouts}
        self._count(step, 1)
        reloaded = self._reloaded.get(step.step, [])
        row = Row(
            **{name: getattr(step, name) for name in COPIED},
            version=step.weight_version,
            tags={tag: Counts(c.rollouts, c.tokens, c.errors) for tag, c in step.tags.items()},
            failed=_failed(by_replica),
            served=self._flags(served),
            reloaded=self._flags(reloaded[0] if len(reloaded) == 1 else set().union(*reloaded)),
            canary=self._canary.get(step.step, {}),
        )
        tags = {TRAIN_TAG: Tagged(step.rollouts, step.tokens, step.errors, trained), **step.tags}
        for tag, c in tags.items():
            if c.errors:
                counted = c.rollouts, c.errors, _failed(c.replicas)
                self.failing.append(records.Failure(row.step, row.version, tag, *counted))
        if None in step.metrics.values():
            self.non_finite.append(row)
        self._last_added, self.reported = step, max(self.reported, step.time)
        return row

    def _count(self, step: StepRecord, sign: int) -> None:
        def add(totals: Counter[str], counts: dict[str, int]) -> None:
            for name, count in counts.items():
                totals[name] += sign * count

        for name, counts in _failed(step.by_replica()).items() if step.errors else ():
            self.replicas[name].errors += sign * sum(counts.errors.values())
        add(self.totals["errors"], step.errors)
        add(self.totals["retried"], step.retried)
        add(self.totals["all"], {"rollouts": step.rollouts, "tokens": step.tokens})
        for tag, counts in step.tags.items():
            add(self.tagged[tag], counts.errors)

    def _flags(self, names: Collection[str]) -> str | int:
        if len(names) == len(self.replicas):
            return len(names)
        return "".join(["01"[name in names] for name in self.replicas])

    def _add_event(self, event: EventRecord) -> None:
        first, self.opened = not self.opened, self.opened or event.time
        self.reported = max(self.reported, event.time)
        self.totals["events"][event.event] += 1
        if event.event in ("verified", "check_failed"):
            self.checked[event.step].append(self._events.start)
        if event.event == "run_closed":
            self._closed = event
        elif event.event == "halted":
            self.failure = event.reason
        elif event.event == "run_opened":
            self._closed, self.failure, self.started = None, None, event
            self._settle()
            for replica in self.replicas.values():  # a resumed run starts its own
                replica.state, replica.version = "removed", None
        elif event.event == "verified":
            self._add_verified(event)
        elif event.event == "published":
            self._add_published(event)
        elif event.replica:
            self._add_to_replica(event, self._replica(event.replica))
        if (incident := records.incident_of(event)) and not (first and event.event == "run_opened"):
            self.incidents.append(incident)

    def _add_verified(self, event: EventRecord) -> None:
        if self._unsettled and self._unsettled[-1].event == "verified":
            self._settle()
        self._unsettled.append(event)
        used = self._canary[event.step]
        used |= {kind: max(share, used.get(kind, 0)) for kind, share in event.used.items()}

    def _add_published(self, event: EventRecord) -> None:
        """It supersedes the last one if it names the same replicas, as it nearly always does."""
        verified = [e for e in self._unsettled[-1:] if e.event == "verified"]
        is_routine = bytes(event.replicas) == self._published[0]
        if not (is_routine and all(e.version == event.version for e in verified)):
            verified = []
            self._settle()
            self._published = bytes(event.replicas), frozenset(event.names())
            self._known(event.names())
        self._unsettled, self.version = [*verified, event], event.version or 0
        self._reloaded[event.step].append(self._published[1])

    def _settle(self) -> None:
        """Where the guards only record, a replica serves a version without being verified."""
        events, self._unsettled = self._unsettled, []
        for event in events:
            figures = event.figures()
            for name in (names := [*figures] or event.names()):
                replica = self._replica(name)
                replica.state, replica.version = "serving", event.version
                if canary := figures.get(name):
                    replica.reason = replica.canary_failure = None
                    replica.canary, replica.canary_version = canary, event.version
                    replica.builds, replica.conversions = canary.builds, canary.conversions
            if figures and event.version:
                self._reloaded[event.step].append(frozenset(names))

    def _add_to_replica(self, event: EventRecord, replica: Replica) -> None:
        if event.event in STATES:
            replica.state, replica.version = STATES[event.event], None
            replica.reason = event.reason or replica.reason
        if event.event == "replica_started":
            replica.node, replica.profile = event.node, event.profile
        elif event.event == "replica_restarting":
            replica.restarts += 1
        elif event.event == "audited" and (kernel := event.kernel):
            replica.kernel, replica.builds = kernel, kernel.get("builds")
            replica.conversions = kernel.get("conversions")
        elif event.check in ("canary", "reload"):
            replica.canary_version, replica.canary_failure = event.version, event.detail

    def _add_status(self) -> None:
        """The coordinator's heartbeat, and the states that are too brief to be events."""
        if self._closed or not (file := self.file(STATUS)):
            return
        try:
            status = msgspec.json.decode(file.read_bytes(), type=records.LiveStatus)
        except msgspec.DecodeError:  # it is no record, and another release may write it otherwise
            return
        self.reported = max(self.reported, status.time)
        for live in status.replicas:
            replica = self._replica(live.name)
            replica.state, replica.profile = live.state, live.profile


def _under_any_tag(trained: dict[str, Counts], tags: dict[str, Tagged]) -> dict[str, Counts]:
    replicas = dict(trained)
    for tagged in tags.values():
        for name, more in tagged.replicas.items():
            had = replicas.get(name, Counts())
            errors = dict(Counter(had.errors) + Counter(more.errors)) if more.errors else had.errors
            replicas[name] = Counts(had.rollouts + more.rollouts, had.tokens + more.tokens, errors)
    return replicas


def _failed(replicas: dict[str, Counts]) -> dict[str, Counts]:
    return {name: counts for name, counts in replicas.items() if counts.errors}
