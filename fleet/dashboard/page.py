"""The page: served with links to its parts, or written as one file that holds them and the data."""

import base64
import hashlib
import html
from importlib import util
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec

from fleet.dashboard import index, rollouts
from fleet.dashboard.checks import read_checks
from fleet.dashboard.configs import differences
from fleet.dashboard.search import Search
from fleet.errors import ConfigError, FleetError

STATIC = Path(__file__).with_name("static")
BOKEH = Path(str(getattr(util.find_spec("bokeh"), "origin", ""))).parent / "server/static/js"
OURS = ("dom.js", "bins.js", "charts.js", "plot.js", "views.js", "step.js", "main.js")
SCRIPTS = {name: BOKEH / name for name in ("bokeh.min.js", "bokeh-api.min.js")}
SCRIPTS |= {name: STATIC / name for name in OURS}
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src {}"
STEPS_IN_A_REPORT = 20


def live_page(runs: index.RunIndex) -> str:
    links = "".join(f'<script defer src="static/{name}"></script>' for name in SCRIPTS)
    if runs.only:  # so that the server reads the run while the scripts start
        first = urlencode({"name": runs.only, "steps": 0, "incidents": 0, "quick": "true"})
        links += f'<link rel="preload" as="fetch" crossorigin href="api/run?{html.escape(first)}">'
    return _page(runs, POLICY.format("'self'; connect-src 'self'"), links)


def report(folder: Path) -> str:
    """It holds the first page of rollouts of the last steps, and of the first that had errors."""
    runs = index.RunIndex(folder)
    answers: dict[str, Any] = {"runs": runs.listing()}
    if not answers["runs"]["runs"]:
        raise ConfigError(f"{folder} holds no run")
    found = {}
    for name, run in runs.each():
        answers[f"run {name}"], found[name] = index.detail(name, run), run
        rows = [*run.rows, *filter(None, [run.open_step])]
        failing = list(dict.fromkeys(failure.step for failure in run.failing))[:STEPS_IN_A_REPORT]
        steps = {
            *failing,
            *(row.step for row in rows[-2:]),
            answers[f"run {name}"]["verdict"]["step"],
        }
        for step in steps - {None}:
            try:
                page = rollouts.read_page(
                    run, rows, Search(name=name, step=step, whole_groups=True)
                )
            except FleetError as error:  # a damaged run is the one most worth reporting
                page = {"problem": str(error)}
            answers[f"rollouts {name} {step} 1"] = page
            answers[f"checks {name} {step}"] = read_checks(run, step)
    answers["configs"] = differences(found)
    data = msgspec.json.encode(answers).decode().replace("<", "\\u003c")
    scripts = [file.read_text(encoding="utf-8") for file in SCRIPTS.values()]
    hashes = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts)
    return _page(
        runs,
        POLICY.format(" ".join(f"'sha256-{one}'" for one in hashes)),
        f'<script id="report" type="application/json">{data}</script>'
        + "".join(f"<script>{script}</script>" for script in scripts),
    )


def _page(runs: index.RunIndex, policy: str, scripts: str) -> str:
    style = (STATIC / "style.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>fleet</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<link rel="icon" href="data:,"><style>{style}</style></head>
<body data-only="{html.escape(runs.only or "")}">
<header id="header"></header><main id="main"></main>{scripts}</body></html>
"""
