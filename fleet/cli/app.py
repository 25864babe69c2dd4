"""Commands and exit statuses. Each command imports what it needs, so that --help is quick."""

import logging
import signal
import sys
from collections.abc import Sequence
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
    from fleet.cli.steps import StepPrinter
    from fleet.train.job import run_job

    run_job(plan, StepPrinter(plan))


@app.command()
def check(
    config: Annotated[str, typer.Argument(help="A YAML file.")], overrides: Overrides = None
) -> None:
    """Validate a config and print its plan, starting nothing."""
    plan = _plan(config, overrides, to_start=False)
    from fleet.cli.plan import print_plan

    print_plan(plan)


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
    except FleetError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
