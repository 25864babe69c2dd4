"""The dashboard's routes."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fleet.dashboard import page
from fleet.dashboard.checks import read_checks
from fleet.dashboard.configs import differences
from fleet.dashboard.index import RunIndex, current, detail
from fleet.dashboard.metrics import RunCollector
from fleet.dashboard.rollouts import read_page
from fleet.dashboard.run import Run
from fleet.dashboard.search import Search
from fleet.errors import FleetError

Count = Annotated[int, Query(ge=0, le=10**12)]
Number = Annotated[int, Query(ge=1, le=10**12)]


def make_app(folder: Path) -> FastAPI:
    app, index = FastAPI(openapi_url=None), RunIndex(folder)

    def find(name: str) -> Run:
        if run := index.find(name):
            return run
        raise HTTPException(404, f"No such run: {name}")

    @app.get("/")
    def home() -> Response:
        return HTMLResponse(page.live_page(index))

    @app.get("/static/{name}")
    def script(name: str) -> Response:
        if name not in page.SCRIPTS:
            raise HTTPException(404)
        # In one piece: each chunk of a stream would wait its turn behind the reading of a long run.
        return Response(page.SCRIPTS[name].read_bytes(), media_type="text/javascript")

    @app.get("/api/runs")
    def runs() -> Response:
        return _json(index.listing())

    @app.get("/api/run")
    def run(
        name: str, epoch: str = "", steps: Count = 0, incidents: Count = 0, quick: bool = False
    ) -> Response:
        with current(found := find(name)):
            return _json(detail(name, found, epoch, steps, incidents, quick))

    @app.get("/api/rollouts")
    def rollouts(search: Annotated[Search, Query()]) -> Response:
        with current(found := find(search.name)):
            steps = [*found.rows, *filter(None, [found.open_step])]
        if (answer := read_page(found, steps, search)) is None:
            raise HTTPException(404, f"step {search.step} has no stored rollouts")
        return _json(answer)

    @app.get("/api/checks")
    def checks(name: str, step: Number) -> Response:
        with current(found := find(name)):
            return _json(read_checks(found, step))

    @app.get("/api/configs")
    def configs(name: Annotated[list[str], Query(max_length=64)]) -> Response:
        return _json(differences({one: find(one) for one in name}))

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(RunCollector(index)), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(FleetError)
    @app.exception_handler(OSError)
    def unreadable(_: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 500)

    return app


def _json(content: Any) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
