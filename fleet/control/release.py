"""One version of the weights, and all that is needed to put it on another replica."""

from dataclasses import dataclass, field

from fleet.engine.canary import Probe
from fleet.weights.digests import Digests
from fleet.weights.manifest import Manifest


@dataclass(eq=False)
class Release:
    version: int
    ticket: int = 0
    """What the stores call it. Version 0 is in none of them: replicas read its checkpoint."""
    manifest: Manifest = field(default_factory=dict)
    digests: Digests = field(default_factory=dict)
    standards: dict[str, Probe] = field(default_factory=dict)
    """By pool, the canary that a replica which comes to this version later must match."""
