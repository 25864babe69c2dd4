"""One version of the weights, and all that is needed to put it on another replica."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fleet.control.member import Member
from fleet.control.protocol import Store
from fleet.engine.canary import Probe
from fleet.sync.digests import Digests
from fleet.sync.manifest import Manifest


class Standard(NamedTuple):
    """The canary that a replica which comes to a version later must match."""

    probe: Probe
    witness: Member | None = None
    """Set while this replica's word is all there is for it."""


@dataclass(eq=False)
class Release:
    version: int
    ticket: int = 0
    """What the stores call it. Version 0 is in none of them: replicas read its checkpoint."""
    manifest: Manifest = field(default_factory=dict)
    digests: Digests = field(default_factory=dict)
    standards: dict[str, Standard] = field(default_factory=dict)
    """By pool."""
    holders: dict[Store, str] = field(default_factory=dict)
    """The path of its image in each."""
