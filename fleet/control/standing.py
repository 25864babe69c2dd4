"""Find a fleet that another job started, by its coordinator's name."""

import os
import secrets
from pathlib import Path
from typing import Any

import ray

from fleet.errors import FleetError

PREFIX = "fleet-coordinator"


def name_for(folder: Path) -> str:
    """Never taken, so that it is the run directory that refuses a second writer, and says why."""
    return f"{PREFIX}:{secrets.token_hex(4)}:{folder}"


def find(run_dir: str | os.PathLike[str] | None) -> tuple[Any, Path]:
    """The coordinator's handle, and its run directory."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    fleets = [
        (actor, Path(actor["name"].split(":", 2)[2]))
        for actor in actors
        if actor["name"].startswith(f"{PREFIX}:")
    ]
    ending = Path(run_dir or "").expanduser().parts
    matches = [
        (a, folder) for a, folder in fleets if folder.parts[::-1][: len(ending)] == ending[::-1]
    ]
    if len(matches) != 1:
        running = ", ".join(sorted(str(folder) for _, folder in fleets)) or "none"
        problem = "several fleets fit, so name one's run_dir" if matches else "no such fleet"
        raise FleetError(f"{problem}. Running on this Ray cluster: {running}")
    ((actor, folder),) = matches
    return ray.get_actor(**actor), folder
