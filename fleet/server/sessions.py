"""The conversations that the server has answered, as the tokens that the model saw and wrote."""

import threading
import time
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from fleet import Rollout
from fleet.server.protocol import ApiError, Json

MAX_TURNS = 4096  # of one session


class Turn:
    """It holds only the tokens that it adds to the turn before."""

    def __init__(self, before: "Turn | None", rollout: Rollout) -> None:
        self.before, self.id = before, rollout.id
        self.length = len(rollout.prompt_ids) + len(rollout.token_ids)
        self.given = array("i", rollout.prompt_ids[before.length if before else 0 :])
        self.sampled, self.logprobs = array("i", rollout.token_ids), array("f", rollout.logprobs)
        self.versions = array("i", rollout.weight_versions)

    def history(self) -> list["Turn"]:
        turns = [self]
        while before := turns[-1].before:
            turns.append(before)
        return turns[::-1]

    def token_ids(self) -> list[int]:
        return [token for turn in self.history() for token in turn.given + turn.sampled]

    def trajectory(self) -> Json:
        mask, logprobs, versions = list[int](), list[float](), list[int | None]()
        for turn in (turns := self.history()):
            mask += [0] * len(turn.given) + [1] * len(turn.sampled)
            logprobs += [*[0.0] * len(turn.given), *turn.logprobs]
            versions += [*[None] * len(turn.given), *turn.versions]
        lists = {"mask": mask, "logprobs": logprobs, "weight_versions": versions}
        return {"token_ids": self.token_ids(), **lists, "rollout_ids": [turn.id for turn in turns]}


@dataclass
class _Session:
    used: float = 0
    turns: list[Turn] = field(default_factory=list)
    by_digest: dict[bytes, Turn] = field(default_factory=dict)


class _Recent:
    def __init__(self, most: int, seconds: float) -> None:
        self._most, self._seconds = most, seconds
        self._sessions = OrderedDict[str | bytes, _Session]()

    def use(self, name: str | bytes, *, create: bool = False) -> _Session | None:
        sessions, now = self._sessions, time.monotonic()
        while sessions and next(iter(sessions.values())).used < now - self._seconds:
            sessions.popitem(last=False)
        if session := sessions.setdefault(name, _Session()) if create else sessions.get(name):
            session.used = now
            sessions.move_to_end(name)
        if len(sessions) > self._most:
            sessions.popitem(last=False)
        return session


class Sessions:
    """A turn is found by the digest of its conversation, up to and with its answer."""

    def __init__(self, most: int, seconds: float) -> None:
        # Apart, so that chats without a name never push out what a trainer has yet to read.
        self._named, self._unnamed = _Recent(most, seconds), _Recent(most, seconds)
        self._lock = threading.Lock()

    def find(self, name: str | None, digest: bytes) -> Turn | None:
        """A named session never continues another's."""
        with self._lock:
            session = self._named.use(name) if name else self._unnamed.use(digest)
            if session and len(session.turns) >= MAX_TURNS:
                raise ApiError(f"a session is limited to {MAX_TURNS:,} answers", param="session_id")
            return session.by_digest.get(digest) if session else None

    def add(self, name: str | None, digest: bytes, turn: Turn) -> None:
        with self._lock:
            session = (self._named if name else self._unnamed).use(name or digest, create=True)
            assert session
            session.by_digest[digest] = turn
            if name:
                session.turns.append(turn)

    def trajectories(self, name: str) -> list[Json]:
        """One for each answer that no later request continued."""
        with self._lock:
            if not (session := self._named.use(name)):
                raise ApiError("there is no such session, or it has expired", 404, "not_found")
            turns = [*session.turns]
        continued = {turn.before for turn in turns}
        return [turn.trajectory() for turn in turns if turn not in continued]
