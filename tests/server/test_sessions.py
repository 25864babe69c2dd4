import time
from contextlib import suppress
from types import SimpleNamespace

import pytest

from fleet import Rollout
from fleet.server import sessions
from fleet.server.protocol import ApiError
from fleet.server.sessions import Sessions, Turn

pytestmark = pytest.mark.contract


def turn(before, prompt_ids, token, reasoning=""):
    each = {"token_ids": [token], "logprobs": [-1.0], "weight_versions": [token]}
    return Turn(before, Rollout(id=str(token), prompt_ids=prompt_ids, **each), reasoning)


def test_each_answer_that_was_not_continued_ends_a_trajectory():
    kept = Sessions(1, 60)
    kept.add("a", b"1", first := turn(None, [1], 2))
    for token in 4, 5:
        kept.add("a", bytes(token), turn(kept.find("a", b"1"), [*first.token_ids(), 3], token))
    one, other = kept.read("a")["trajectories"]
    assert (one["token_ids"], one["mask"]) == ([1, 2, 3, 4], [0, 1, 0, 1])
    assert (other["weight_versions"], other["rollout_ids"]) == ([None, 2, None, 5], ["2", "5"])
    assert kept.find("b", b"1") is kept.find(None, b"1") is None


def test_answers_that_read_the_same_are_told_apart_by_their_thinking_or_not_continued():
    kept = Sessions(1, 60)
    for token, reasoning in (2, "A"), (2, "A"), (3, "B"):
        kept.add("a", b"", turn(None, [1], token, reasoning))
    found = [kept.find("a", b"", reasoning) for reasoning in ("A", "B", "C", "")]
    assert [one and one.token_ids() for one in found] == [[1, 2], [1, 3], None, None]


def test_sessions_are_bounded_in_number_length_tokens_and_age(monkeypatch):
    def kept(names):
        found = []
        for name in names:
            with suppress(ApiError):
                session = store.read(name)
                found.append((name, len(session["trajectories"]), session["truncated"]))
        return found

    store = Sessions(2, 60)
    monkeypatch.setattr(sessions, "MAX_TURNS", 2)
    for index, name in enumerate(["a", "b", "a", "a", "c", None, None, None]):
        store.add(name, bytes(index), turn(None, [1], 2))
    assert kept("abc") == [("a", 2, True), ("c", 1, False)]
    monkeypatch.setattr(sessions, "MAX_TOKENS", 5)
    assert kept("ac") == [("c", 1, False)]
    monkeypatch.setattr(sessions, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 61))
    assert kept("c") == []
