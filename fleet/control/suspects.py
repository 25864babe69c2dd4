"""Finds the prompt that crashes engines, among all that were in flight when one crashed.

After one crash, a prompt's samples are kept on one replica. After two, they have a replica to
themselves, or with a few other prompts if there were many. If one crashes alone, it is the cause.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fleet.control.health import Event
from fleet.control.replicas import Replica, ReplicaSet
from fleet.packed import Packed

GROUP = 16  # trying hundreds of prompts one by one would take longer than a further crash

Crash = tuple[Replica, int]
"""With the number of its restart."""


@dataclass(eq=False)
class Suspect:
    """A prompt with samples that are unfinished, in any call."""

    crashes: int = 0
    """Replicas that crash on its samples at the same time count once."""
    company: object = None
    """Those with the same object share a replica with no others. The suspect itself if alone."""
    is_guilty: bool = False
    samples: int = 0
    restarts: set[Crash] = field(default_factory=set)


class Suspects:
    def __init__(self, replicas: ReplicaSet) -> None:
        self._replicas = replicas
        self._open: dict[tuple[bytes, ...], Suspect] = {}
        self._found: set[int] = set()
        """Hashes. If such a prompt comes again it begins alone, since other weights may bear it."""
        self._dealt: dict[Replica, tuple[Crash, int]] = {}
        """Each one's last crash, and how many prompts have been set apart for that."""

    @contextmanager
    def following(self, given: Packed) -> Iterator[Suspect]:
        prompt = given.prompt_ids, *given.images
        if not (suspect := self._open.get(prompt)):
            suspect = self._open[prompt] = Suspect()
            if hash(prompt) in self._found:
                suspect.crashes, suspect.company = 1, suspect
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
        suspect.restarts.add(crash := (replica, replica.health.restarts))
        if suspect.crashes != known:
            return
        suspect.crashes += 1
        if suspect.company is suspect:
            suspect.is_guilty = True
            # An engine that crashed on every prompt would crash in its canary too.
            for crashed, _ in suspect.restarts:
                self._replicas.report(crashed, Event.EXCUSED)
        elif known:
            last, count = self._dealt.get(replica, (crash, 0))
            count = count if last == crash else 0
            self._dealt[replica] = crash, count + 1
            suspect.company = suspect if count < GROUP else (crash, count // GROUP)
