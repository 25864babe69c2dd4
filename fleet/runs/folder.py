"""Where a run's directory is."""

import os
import secrets
import time
from pathlib import Path


def run_folder(run_dir: str | None) -> Path:
    """Ray deletes a job's uploaded working directory, so a relative path never starts from one."""
    default = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    base = Path.home() if "working_dir_files" in Path.cwd().parts else Path.cwd()
    return base / os.path.expanduser(run_dir or default)
