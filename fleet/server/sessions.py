"""The conversations that the server has answered, as the tokens that the model saw and wrote."""

import threading
import time
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from fleet import Rollout
from fleet.server.protocol import ApiError, Json

MAX_TURNS = 4096  # of one session
MAX_TOKENS = 1 << 27  # of all that have a name, and again of all that have none


class Turn:
    """It holds only the tokens that it adds to the turn before."""

    def __init__(self, before: "Turn | None", rollout: Rollout, reasoning: str = "") -> None:
        self.before, self.id, self.reasoning = before, rollout.id, hash(reasoning)
        self.length = len(rollout.prompt_ids) + len(rollout.token_ids)
        self.given = array("i", rollout.prompt_ids[before.length if before else 0 :])
        self.sampled, self.logprobs = array("i", rollout.token_ids), array("f", rollout.logprobs)
        self.versions = array("i", rollout.weight_versions)
        self.tokens: int = hash((before and before.tokens, bytes(self.given + self.sampled)))
        """The same for turns with the same tokens from the start."""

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
    size: int = 0
    is_truncated: bool = False
    turns: list[Turn] = field(default_factory=list)
    by_digest: dict[bytes, list[Turn]] = field(default_factory=dict)


class _Recent:
    def __init__(self, most: int, seconds: float) -> None:
        self._most, self._seconds, self._size = most, seconds, 0
        self._sessions = OrderedDict[str | bytes, _Session]()

    def use(self, name: str | bytes) -> _Session | None:
        self._evict()
        if session := self._sessions.get(name):
            session.used = time.monotonic()
            self._sessions.move_to_end(name)
        return session

    def add(self, name: str | bytes, digest: bytes, turn: Turn, size: int) -> None:
        session = self.use(name) or self._sessions.setdefault(name, _Session(time.monotonic()))
        if len(session.turns) == MAX_TURNS:
            session.is_truncated, session.by_digest = True, {}  # or it might find the wrong turn
            return
        session.turns.append(turn)
        session.by_digest.setdefault(digest, []).append(turn)
        session.size, self._size = session.size + size, self._size + size
        self._evict()

    def _evict(self) -> None:
        sessions, stale = self._sessions, time.monotonic() - self._seconds
        while sessions and (
            len(sessions) > self._most
            or self._size > MAX_TOKENS
            or next(iter(sessions.values())).used < stale
        ):
            self._size -= sessions.popitem(last=False)[1].size


class Sessions:
    """A turn is found by the digest of its conversation, up to and with its answer."""

    def __init__(self, most: int, seconds: float) -> None:
        # Apart, so that chats without a name never push out what a trainer has yet to read.
        self._named, self._unnamed = _Recent(most, seconds), _Recent(most, seconds)
        self._lock = threading.Lock()

    def find(self, name: str | None, digest: bytes, reasoning: str = "") -> Turn | None:
        """None if answers with other tokens read the same, and `reasoning` does not tell which."""
        with self._lock:
            session = self._named.use(name) if name else self._unnamed.use(digest)
            alike = session.by_digest.get(digest, []) if session else []
            turns = [turn for turn in alike if not reasoning or turn.reasoning == hash(reasoning)]
        return turns[-1] if len({turn.tokens for turn in turns}) == 1 else None

    def add(self, name: str | None, digest: bytes, turn: Turn) -> None:
        with self._lock:
            if name:
                self._named.add(name, digest, turn, len(turn.given) + len(turn.sampled))
            else:  # it keeps the turns before it, even once they are evicted
                self._unnamed.add(digest, digest, turn, turn.length)

    def read(self, name: str) -> Json:
        """It has a trajectory for each answer that no later request continued."""
        with self._lock:
            if not (session := self._named.use(name)):
                raise ApiError("there is no such session, or it has expired", 404, "not_found")
            turns = [*session.turns]
        continued = {turn.before for turn in turns}
        trajectories = [turn.trajectory() for turn in turns if turn not in continued]
        return {"session_id": name, "trajectories": trajectories, "truncated": session.is_truncated}
