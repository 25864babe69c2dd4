import time
from types import SimpleNamespace

import pytest

from fleet import Rollout
from fleet.server import sessions
from fleet.server.protocol import ApiError
from fleet.server.sessions import Sessions, Turn

pytestmark = pytest.mark.contract


def turn(before, prompt_ids, token):
    each = {"token_ids": [token], "logprobs": [-1.0], "weight_versions": [token]}
    return Turn(before, Rollout(id=str(token), prompt_ids=prompt_ids, **each))


def test_each_answer_that_was_not_continued_ends_a_trajectory():
    kept = Sessions(1, 60)
    kept.add("a", b"1", first := turn(None, [1], 2))
    for token in 4, 5:
        kept.add("a", bytes(token), turn(kept.find("a", b"1"), [*first.token_ids(), 3], token))
    one, other = kept.trajectories("a")
    assert (one["token_ids"], one["mask"]) == ([1, 2, 3, 4], [0, 1, 0, 1])
    assert (other["weight_versions"], other["rollout_ids"]) == ([None, 2, None, 5], ["2", "5"])
    assert kept.find("b", b"1") is kept.find(None, b"1") is None


def test_sessions_are_bounded_in_number_age_and_length(monkeypatch):
    kept = Sessions(2, 60)
    for name in "a", "b", "a", "c", None, None, None:
        kept.add(name, str(time.monotonic()).encode(), turn(None, [1], 2))
    assert [len(kept.trajectories(name)) for name in "ac"] == [2, 1]
    monkeypatch.setattr(sessions, "MAX_TURNS", 2)
    with pytest.raises(ApiError, match="limited to 2 answers"):
        kept.find("a", b"")
    with pytest.raises(ApiError, match="no such session"):
        kept.trajectories("b")
    monkeypatch.setattr(sessions, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 61))
    with pytest.raises(ApiError, match="no such session"):
        kept.trajectories("c")
