"""Finds the prompt that crashes engines, among all that were in flight when one crashed.

After one crash, a prompt's samples are kept on one replica. After two, they have a replica to
themselves. If that crashes too, the prompt is the cause.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fleet.control.health import Event
from fleet.control.replicas import Replica, ReplicaSet

ALONE = 2


@dataclass(eq=False)
class Suspect:
    """A prompt with samples that are unfinished, in any call."""

    crashes: int = 0
    """Replicas that crash on its samples at the same time count once."""
    samples: int = 0
    restarts: set[tuple[Replica, int]] = field(default_factory=set)

    @property
    def is_guilty(self) -> bool:
        return self.crashes > ALONE


class Suspects:
    def __init__(self, replicas: ReplicaSet) -> None:
        self._replicas = replicas
        self._open: dict[bytes, Suspect] = {}
        self._found: set[int] = set()
        """Hashes. If such a prompt comes again it begins alone, since other weights may bear it."""

    @contextmanager
    def following(self, prompt: bytes) -> Iterator[Suspect]:
        if not (suspect := self._open.get(prompt)):
            suspect = self._open[prompt] = Suspect(ALONE if hash(prompt) in self._found else 0)
        suspect.samples += 1
        try:
            yield suspect
        finally:
            suspect.samples -= 1
            if not suspect.samples:
                del self._open[prompt]
                (self._found.add if suspect.is_guilty else self._found.discard)(hash(prompt))

    def crashed(self, suspect: Suspect, known: int, replica: Replica) -> None:
        """`known` is how many crashes it had when this sample was admitted."""
        was_guilty, suspect.crashes = suspect.is_guilty, max(suspect.crashes, known + 1)
        suspect.restarts.add((replica, replica.health.restarts))
        if suspect.is_guilty and not was_guilty:
            # A replica that crashes on every prompt must still run out of restarts.
            excused = [replica for replica, _ in suspect.restarts if replica.excusable]
            for replica in excused:
                replica.excusable = False
                self._replicas.report(replica, Event.EXCUSED)
