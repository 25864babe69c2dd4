"""Send an actor's output to the run directory."""

import json
import os
import subprocess
import sys
from pathlib import Path

from fleet import errors

LONGEST_LINE = 1 << 24


def send_output_to(log: Path) -> None:
    """At the level of descriptors, so that native code and child processes follow."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with open(log, "ab") as file:
        output = file.fileno()
        if errors.MASKS:
            # A process of its own, since a thread would lose the last words of a crash.
            command, pipe = [sys.executable, "-m", __name__], subprocess.PIPE
            copier = subprocess.Popen(
                command, stdin=pipe, stdout=file, stderr=file, bufsize=0, start_new_session=True
            )
            assert copier.stdin
            copier.stdin.write(json.dumps(errors.MASKS).encode() + b"\n")
            output = copier.stdin.fileno()
        os.dup2(output, 1)
        os.dup2(output, 2)


def _copy_masked() -> None:
    """It ends when the last process that writes to it does."""
    errors.MASKS.update(json.loads(sys.stdin.buffer.readline()))
    while line := sys.stdin.buffer.readline(LONGEST_LINE):
        try:
            os.write(1, os.fsencode(errors.masked(os.fsdecode(line))))
        except OSError:  # a full disk loses this line, where ending here would lose all the rest
            continue


if __name__ == "__main__":
    _copy_masked()
