from hypothesis import given
from hypothesis import strategies as st

from fleet import ReplicaState as State
from fleet.control.health import GONE, Event, Health

SERVED = [Event.STARTED, Event.LOADING, Event.VERIFIED]


def after(*events, max_restarts=2):
    health = Health()
    for event in events:
        health = health.after(event, max_restarts)
    return health


@given(st.lists(st.sampled_from(Event), max_size=60))
def test_only_a_verified_load_leads_to_service(events):
    health = after(*SERVED)
    for event in events:
        before, health = health, health.after(event, 2)
        if health.state is State.SERVING and before.state is not State.SERVING:
            assert (before.state, event) == (State.RELOADING, Event.VERIFIED)
        assert before.restarts <= health.restarts <= 2 + health.excused
        assert before.state not in GONE or health == before
        assert health.state is not State.SERVING or event not in (Event.SUSPECT, Event.BROKEN)


def test_a_replica_that_never_started_is_not_restarted():
    assert after(Event.BROKEN).state is State.FAILED
    assert after(*SERVED, Event.BROKEN).state is State.STARTING


def test_three_strikes_restart_it_unless_a_clean_term_comes_between():
    strike = [Event.SUSPECT, Event.LOADING, Event.VERIFIED]
    assert after(*SERVED, *strike * 2, Event.SUSPECT).state is State.STARTING
    clean = [Event.LOADING, Event.VERIFIED]
    assert after(*SERVED, *strike * 2, *clean, Event.SUSPECT).state is State.QUARANTINED
