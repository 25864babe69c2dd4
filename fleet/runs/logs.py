"""Send an actor's output to the run directory."""

import os
from pathlib import Path


def send_output_to(log: Path) -> None:
    """At the level of descriptors, so that native code and child processes follow."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
