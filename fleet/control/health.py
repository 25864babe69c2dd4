"""A replica's health, as a pure state machine. See docs/monitor-and-recover.md."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from fleet.types import ReplicaState as State

STRIKES = 3
"""Failed checks between two publishes, after which a reload is no longer expected to help."""

GONE = {State.FAILED, State.REMOVED}
LOADABLE = {State.STALE, State.SERVING, State.QUARANTINED, State.ASLEEP}


class Event(Enum):
    STARTED = auto()
    LOADING = auto()
    VERIFIED = auto()
    OUTDATED = auto()
    """It does not hold the version in service, through no fault of its own."""
    SLEEPING = auto()
    STRANDED = auto()
    """Its node cannot get the weights."""
    SUSPECT = auto()
    """Its weights may be wrong, and a reload may mend them."""
    BROKEN = auto()
    """It died, froze or broke the kernel lifecycle. Only a new engine can help."""
    RECONFIGURED = auto()
    """It needs a new engine, through no fault of its own."""
    EXCUSED = auto()
    """One of its restarts was not its fault, or is long ago."""
    SCALED_DOWN = auto()
    DRAINED = auto()


@dataclass(frozen=True)
class Health:
    state: State = State.STARTING
    strikes: int = 0
    restarts: int = 0
    excused: int = 0
    """Those of its restarts that do not count against it."""
    reconfigured: bool = False
    """Whether it is starting with new settings, whose failure would not be its own."""
    has_started: bool = False
    """A replica that has never started is not restarted, since it would only fail again."""
    stranded: bool = False

    @property
    def needs_load(self) -> bool:
        return self.state in (State.STALE, State.QUARANTINED) and not self.stranded

    @property
    def may_serve(self) -> bool:
        """Now or soon, and without a publish: whether a request may wait for it."""
        return self.state not in (*GONE, State.DRAINING) and not self.stranded

    def after(self, event: Event, max_restarts: int) -> "Health":
        """An event that does not apply changes nothing, since reports can arrive late."""
        match self.state, event:
            case ((State.FAILED | State.REMOVED), _):
                return self
            case _, Event.EXCUSED:
                return replace(self, excused=min(self.restarts, self.excused + 1))
            case State.DRAINING, (Event.DRAINED | Event.SUSPECT | Event.BROKEN):
                return self._to(State.REMOVED)
            case State.DRAINING, _:
                return self
            case state, Event.SCALED_DOWN:
                return self._to(State.DRAINING if state is State.SERVING else State.REMOVED)
            case State.STARTING, Event.STARTED:
                return replace(self, state=State.STALE, has_started=True, reconfigured=False)
            case State.SERVING, Event.LOADING:  # it served its whole term, so its record is clean
                return replace(self, state=State.RELOADING, strikes=0)
            case State.SERVING, Event.SLEEPING:
                return replace(self, state=State.ASLEEP, strikes=0)
            case ((State.STALE | State.QUARANTINED), Event.SLEEPING):
                return self._to(State.ASLEEP)
            case ((State.STALE | State.QUARANTINED | State.ASLEEP), Event.LOADING):
                return self._to(State.RELOADING)
            case State.RELOADING, Event.VERIFIED:
                return self._to(State.SERVING)
            case ((State.SERVING | State.RELOADING | State.STALE | State.ASLEEP), Event.OUTDATED):
                return self._to(State.STALE)
            case ((State.STALE | State.QUARANTINED | State.RELOADING), Event.STRANDED):
                return replace(self, state=State.STALE, stranded=True)
            case ((State.SERVING | State.RELOADING), Event.SUSPECT):
                if self.strikes + 1 == STRIKES:
                    return self.after(Event.BROKEN, max_restarts)
                return replace(self, state=State.QUARANTINED, strikes=self.strikes + 1)
            case State.RELOADING, Event.RECONFIGURED:
                return replace(self._restarted(planned=True), reconfigured=True)
            case State.STARTING, Event.BROKEN if self.reconfigured:
                return self._restarted(planned=True)
            case _, Event.BROKEN if (
                self.has_started and self.restarts - self.excused < max_restarts
            ):
                return self._restarted(planned=False)
            case _, Event.BROKEN:
                return self._to(State.FAILED)
        return self

    def _restarted(self, *, planned: bool) -> "Health":
        return Health(restarts=self.restarts + 1, excused=self.excused + planned, has_started=True)

    def _to(self, state: State) -> "Health":
        return replace(self, state=state, stranded=False)
