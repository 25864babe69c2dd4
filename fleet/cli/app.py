"""Commands and exit statuses. Each command imports what it needs, so that --help is quick."""

import logging
import re
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fleet.errors import ConfigError, FleetError

if TYPE_CHECKING:
    from fleet.plan import Plan

app = typer.Typer(
    help="RL rollouts from vLLM replicas on Ray, reloaded from the trainer at every step.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

RunDir = Annotated[Path, typer.Argument(help="The run's directory.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as pools.rollout.replicas=4."),
]


@app.command()
def run(
    config: Annotated[
        str | None, typer.Argument(help="A YAML file. Default: a small job that fits a CPU.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Run the RL loop."""
    plan = _plan(config, overrides)
    from fleet.cli.steps import print_step
    from fleet.train.job import run_job

    run_job(plan, partial(print_step, of=plan.config.train.steps if plan.config.train else 0))


@app.command()
def check(
    config: Annotated[str, typer.Argument(help="A YAML file.")], overrides: Overrides = None
) -> None:
    """Validate a config and print its plan, starting nothing."""
    plan = _plan(config, overrides, to_start=False)
    from fleet.cli.plan import print_plan

    print_plan(plan)


@app.command()
def drill(
    config: Annotated[str, typer.Argument(help="A YAML file.")], overrides: Overrides = None
) -> None:
    """Prove that this model reloads correctly on this hardware."""
    plan = _plan(config, overrides)
    from fleet.cli.tables import print_verdicts
    from fleet.drill.run import drill

    print_verdicts(verdicts := drill(plan.config))
    if failed := sum(not verdict.passed for verdict in verdicts):
        raise FleetError(f"{failed} of {len(verdicts)} checks failed")


@app.command()
def status(run_dir: RunDir) -> None:
    """Show the replicas of a running fleet."""
    from fleet.cli.tables import print_status
    from fleet.runs import live

    print_status(live.read_status(run_dir))


@app.command()
def scale(
    run_dir: RunDir,
    replicas: Annotated[int, typer.Argument(min=0, help="How many the pool should have.")],
    pool: Annotated[str | None, typer.Option(help="Required if there are several.")] = None,
) -> None:
    """Add or drain replicas of a running fleet, and wait until that is done."""
    from fleet.cli.tables import print_status
    from fleet.config.load import POOL_NAME
    from fleet.runs import live

    if pool is not None and not re.fullmatch(POOL_NAME, pool):
        raise ConfigError(f"no pool is named {pool!r}")
    print_status(live.order_scale(run_dir, replicas, pool))


def _plan(config: str | None, overrides: list[str] | None, *, to_start: bool = True) -> "Plan":
    from fleet.config import DEFAULT_CONFIG, load_config

    overrides = overrides or []
    if config and "=" in config and not Path(config).exists():
        overrides, config = [config, *overrides], None
    loaded = load_config(config or DEFAULT_CONFIG, overrides)
    from fleet.plan import make_plan

    return make_plan(loaded, to_start=to_start)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `fleet` command, and exit with its status."""
    logger = logging.getLogger("fleet")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # closes in order
    try:
        app(args=arguments, prog_name="fleet")
    except (FleetError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
