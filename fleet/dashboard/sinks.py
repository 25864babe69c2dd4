"""Copies of each step's figures, for TensorBoard and Weights & Biases."""

import hashlib
import logging
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fleet.dashboard.records import Row
from fleet.dashboard.run import Run
from fleet.errors import ConfigError
from fleet.plan import checks
from fleet.runs import records

POLL_SECONDS = 2

Write = Callable[[int, dict[str, float]], None]

logger = logging.getLogger(__name__)


def figures(row: Row) -> dict[str, float]:
    errors = {"all": sum(row.errors.values()), "non_finite": 0, **row.errors}
    groups: dict[str, Mapping[str, float | None]] = {
        "errors": errors,
        **{f"errors/{tag}": {"non_finite": 0, **c.errors} for tag, c in row.tags.items()},
        "retried": row.retried,
        "seconds": row.seconds,
        "train": row.metrics,
    }
    return {"rollouts": row.rollouts, "tokens": row.tokens, "weight_version": row.version} | {
        f"{group}/{name}": math.nan if value is None else value
        for group, values in groups.items()
        for name, value in values.items()
    }


@contextmanager
def tensorboard(run: Run) -> Iterator[Write]:
    from tensorboardX import SummaryWriter

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    # Each start writes every step again, and has TensorBoard forget the earlier copy.
    with SummaryWriter(str(run.folder / "tensorboard"), purge_step=0, flush_secs=10) as writer:
        yield write


@contextmanager
def wandb(run: Run) -> Iterator[Write]:
    """Its own environment variables name the project and hold the key."""
    import wandb

    identity = hashlib.sha256(bytes(run.folder) + str(run.opened).encode()).hexdigest()[:16]
    with wandb.init(id=identity, name=run.folder.name, dir=run.folder, resume="allow") as remote:
        first = remote.step  # those before it were sent by an earlier start

        def write(step: int, values: dict[str, float]) -> None:
            if step >= first:
                remote.log(values, step=step, commit=True)

        yield write


SINKS = {"tensorboard": tensorboard, "wandb": wandb}


def check_usable(folder: Path, sinks: list[str]) -> None:
    checks.check_sinks("--sink", sinks)
    if sinks and not (folder / records.STEPS).exists():
        raise ConfigError(f"--sink: {folder} is not the directory of one run")


@contextmanager
def copying(folder: Path, sinks: Iterable[str]) -> Iterator[None]:
    """Each has a thread, so that one that is stuck holds up no other. Leaving writes the rest."""
    ending = threading.Event()
    with ExitStack() as stack:
        for sink in dict.fromkeys(sinks):
            thread = threading.Thread(target=_follow, args=[Run(folder), sink, ending], daemon=True)
            thread.start()
            stack.callback(thread.join, 60)
        stack.callback(ending.set)
        yield


def _follow(run: Run, sink: str, ending: threading.Event) -> None:
    try:
        run.update()
        with SINKS[sink](run) as write:
            written, last = 0, False
            while not last:
                last = ending.wait(POLL_SECONDS)
                run.update()
                for row in run.rows[written:]:
                    write(row.step, figures(row))
                written = len(run.rows)
    except Exception:
        logger.exception("the %s sink has stopped", sink)
