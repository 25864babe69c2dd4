"""Commands and exit statuses. Each command imports what it needs, so that --help is quick."""

import gc
import io
import logging
import os
import re
import signal
import socket
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console
from rich.table import Table
from typer import Argument, Option, Typer

from fleet.config import DEFAULT_CONFIG, Config, Dashboard, load_config
from fleet.config.environment import LOOPBACK
from fleet.config.load import POOL_NAME
from fleet.errors import ConfigError, FleetError, masked
from fleet.server import web

if TYPE_CHECKING:
    from fleet.plan import Plan

app = Typer(
    help="RL rollouts from vLLM replicas on Ray, reloaded from the trainer at every step.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

RunDir = Annotated[Path, Argument(help="The run's directory.")]
ConfigFile = Annotated[str, Argument(help="A YAML file.")]
AnyConfig = Annotated[str | None, Argument(help="A YAML file. Default: a small job for a CPU.")]
Runs = Annotated[Path, Argument(metavar="DIR", help="A run's directory, or a folder of them.")]
Host = Annotated[
    str, Option(help="Any but loopback needs FLEET_TOKEN. Once set, clients must give it.")
]
Elsewhere = Annotated[
    str | None,
    Option(metavar="GPUS", help="Plan for GPUs that are elsewhere: 1xL4, 8xH100, 2x8xB200, ..."),
]
Sink = StrEnum("Sink", ["tensorboard", "wandb"])
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Overrides, such as pools.rollout.replicas=4."),
]


@app.command()
def run(config: AnyConfig = None, overrides: Overrides = None) -> None:
    """Run the RL loop."""
    plan = _plan(config, overrides)
    from fleet.recipes.job import print_progress, run_job

    run_job(plan, partial(print_progress, of=plan.config.train.steps if plan.config.train else 0))


@app.command("eval")
def evaluate(config: AnyConfig = None, overrides: Overrides = None) -> None:
    """Score a model or a checkpoint on the task, without training it."""
    loaded = _load(config, overrides)
    if not any(override.startswith("run_dir=") for override in (config or "", *(overrides or ()))):
        loaded.run_dir = None  # the file's is that of the training run
    from fleet.recipes.job import evaluate_model, results_of

    results = results_of(evaluate_model(loaded))
    _print_table(("Metric", "Value"), ((name, round(one, 4)) for name, one in results.items()))


@app.command()
def check(config: ConfigFile, overrides: Overrides = None, hardware: Elsewhere = None) -> None:
    """Validate a config and its task, and print the plan, starting nothing."""
    loaded = _load(config, overrides)
    from fleet.cli.check import check_here, check_on

    with redirect_stdout(io.StringIO()) as text:
        if hardware is None:
            check_here(loaded)
        else:
            check_on(hardware, loaded)
    print(masked(text.getvalue()), end="")


@app.command()
def serve(
    config: ConfigFile,
    overrides: Overrides = None,
    port: Annotated[int, Option(min=0, max=65_535, help="0 is any that is free.")] = 8000,
    host: Host = LOOPBACK,
) -> None:
    """Keep a fleet running, behind HTTP, for a trainer of your own."""
    plan = _plan(config, [*(overrides or ()), "train=null"])
    with web.listen(host, port) as listener:
        _serve(plan.config, listener)


@app.command()
def drill(config: ConfigFile, overrides: Overrides = None) -> None:
    """Prove that this model reloads correctly on this hardware."""
    plan = _plan(config, overrides)
    from fleet.drill import drill

    verdicts = drill(plan.config)
    rows = ((pool, check, "pass" if ok else "FAIL", detail) for pool, check, ok, detail in verdicts)
    _print_table(("Pool", "Check", "Verdict", "Detail"), rows)
    if failed := sum(not verdict.passed for verdict in verdicts):
        raise FleetError(f"{failed} of {len(verdicts)} checks failed")


@app.command()
def status(run_dir: RunDir) -> None:
    """Show the replicas of a running fleet."""
    from fleet.runs import live

    _print_status(live.read_status(run_dir))


@app.command()
def scale(
    run_dir: RunDir,
    replicas: Annotated[int, Argument(min=0, help="How many the pool should have.")],
    pool: Annotated[str | None, Option(help="Required if there are several.")] = None,
) -> None:
    """Add or drain replicas of a running fleet, and wait until that is done."""
    from fleet.runs import live

    if pool is not None and not re.fullmatch(POOL_NAME, pool):
        raise ConfigError(f"no pool is named {pool!r}")
    _print_status(live.request_scale(run_dir, replicas, pool))


@app.command()
def dashboard(
    folder: Runs,
    port: Annotated[
        int | None, Option(min=0, max=65_535, help="Default: 8300, or any that is free.")
    ] = None,
    host: Host = LOOPBACK,
    sink: Annotated[list[Sink] | None, Option(help="Also copy the run's figures there.")] = None,
) -> None:
    """Show a run, live or finished, or a folder of runs."""
    from fleet.dashboard.app import make_app
    from fleet.dashboard.sinks import check_usable, copying

    pages = make_app(folder)
    check_usable(folder, sinks := list(map(str, sink or ())))
    with (
        web.listen(host, Dashboard.port if port is None else port, or_any=port is None) as listener,
        copying(folder, sinks),
    ):
        print(f"dashboard: {web.address(listener)}", flush=True)
        web.serve(pages, listener)


@app.command()
def report(
    folder: Runs,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Default: NAME-report.html, here.")
    ] = None,
) -> None:
    """Write the dashboard as one HTML file, to attach to a bug report."""
    from fleet.dashboard import page

    output = output or Path(f"{folder.resolve().name}-report.html")
    output.write_text(page.report(folder), encoding="utf-8", newline="")
    print(f"wrote {output}. It holds prompts and model output, so read it before you share it.")


@app.command()
def bench(
    names: Annotated[list[str] | None, Argument(help="Default: the main ones.")] = None,
    json: Annotated[Path | None, Option(help="Also write the results to this file.")] = None,
) -> None:
    """Measure the fleet, each figure beside its baseline."""
    from fleet.bench.suite import run_benchmarks

    os.environ.pop("RAY_ADDRESS", None)  # the figures are this machine's
    run_benchmarks(names or [], json)


def _load(config: str | None, overrides: list[str] | None) -> Config:
    overrides = overrides or []
    if config and "=" in config and not Path(config).exists():
        overrides, config = [config, *overrides], None
    return load_config(config or DEFAULT_CONFIG, overrides)


def _plan(config: str | None, overrides: list[str] | None) -> "Plan":
    loaded = _load(config, overrides)
    from fleet.plan import make_plan

    return make_plan(loaded)


def _serve(config: Config, listener: socket.socket) -> None:
    """Runs a fleet, its dashboard and the routes until a signal ends them."""
    from fleet import Fleet
    from fleet.dashboard.process import dashboard_process

    settings = config.serve
    if settings.pool is None and config.mixes_profiles:
        raise ConfigError("serve.pool: is required, since the pools differ in profile")
    root = Path(settings.weights_root).expanduser().resolve() if settings.weights_root else None
    if root and root.is_file():
        raise ConfigError(f"serve.weights_root: {root} is a file")
    with ExitStack() as last_to_end, Fleet.start(config) as fleet:
        last_to_end.enter_context(dashboard_process(fleet.run_dir, config.dashboard))
        from fleet.server.app import make_app  # imports vLLM, so a bad config fails before it

        app = make_app(fleet, config, root)
        address = web.address(listener).partition("/?")[0]
        print(f"serving {masked(fleet.model)} at {address}", flush=True)
        gc.freeze()  # or each full collection would hold up all requests to scan what was imported
        web.serve(app, listener)


def _print_status(status: Mapping[str, Any]) -> None:
    print(f"Step {status['step']}, version {status['version']}")
    columns = ("name", "state", "version", "restarts", "node", "pid", "reason")
    rows = ([replica[column] for column in columns] for replica in status["replicas"])
    _print_table(("Replica", "State", "Version", "Restarts", "Node", "PID", "Reason"), rows)


def _print_table(heads: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*heads, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # a row stays on one line, for grep
    console.print(table)


class _Masking(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the `fleet` command, and exit with its status."""
    logger = logging.getLogger("fleet")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.handlers[0].setFormatter(_Masking())
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # closes in order
    try:
        app(args=arguments, prog_name="fleet")
    except (FleetError, OSError) as error:
        print(masked(f"error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except Exception:
        sys.exit(masked(traceback.format_exc().rstrip()))
