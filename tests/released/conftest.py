import logging
import shutil
import signal
import sys
from pathlib import Path

import pytest

from fleet import main


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Works in a copy of the folder in which the release ran."""
    shutil.copytree(Path(__file__).with_name("finished"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # loading a reward adds its folder
    sys.modules.pop("reward", None)
    yield tmp_path
    sys.modules.pop("reward", None)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `fleet ...`, requires an exit status, and returns what it printed."""
    logger = logging.getLogger("fleet")
    for name in ("handlers", "propagate"):  # which `main` replaces
        monkeypatch.setattr(logger, name, getattr(logger, name))
    level, on_sigterm = logger.level, signal.getsignal(signal.SIGTERM)

    def command(*arguments, status=0):
        with pytest.raises(SystemExit) as exited:
            main(list(map(str, arguments)))
        printed = "".join(capsys.readouterr())
        assert exited.value.code == status, printed
        return printed

    yield command
    logger.setLevel(level)
    signal.signal(signal.SIGTERM, on_sigterm)
