"""The routes with which a trainer pauses the fleet, has it load a checkpoint, and resumes it."""

import asyncio
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request

from fleet import Fleet
from fleet.errors import describe
from fleet.server.protocol import ApiError, Json, api_errors, only, read_body
from fleet.sync.checkpoint import shards


def add_routes(app: FastAPI, fleet: Fleet, root: Path | None, unpaused: asyncio.Event) -> None:
    publishing = asyncio.Lock()

    @app.post("/pause")
    async def pause(request: Request) -> Json:
        """A publish drains the replicas by itself, so only new requests have to wait."""
        given = {**request.query_params, **await read_body(request)}
        only({"clear_cache"}, given, mode="keep")  # a reload clears it regardless
        unpaused.clear()
        return {"status": "paused"}

    @app.post("/resume")
    async def resume() -> Json:
        unpaused.set()
        return {"status": "resumed"}

    @app.post("/update_weights")
    async def update_weights(request: Request) -> Json:
        given = only({"weight_dir"}, await read_body(request))
        async with publishing:
            with api_errors():
                folder = await asyncio.to_thread(allowed_folder, given.get("weight_dir"), root)
                report = await asyncio.to_thread(fleet.publish, folder)
        return {"status": "ok", "weight_version": report.version, "replicas": report.replicas}


def allowed_folder(weight_dir: Any, root: Path | None) -> Path:
    """Only files under the root may be read, wherever links or an index file lead."""
    if root is None:
        raise ApiError("set serve.weights_root to allow updates", 403, "forbidden")
    if not (isinstance(weight_dir, str) and weight_dir):
        raise ApiError("weight_dir: expected a path", param="weight_dir")

    def inside(path: Path) -> Path:
        if not path.resolve().is_relative_to(root):
            raise ApiError("weight_dir: it leads out of serve.weights_root", 403, "forbidden")
        if path.exists() and not (path.is_dir() or path.is_file()):  # a pipe would block for ever
            raise ApiError(f"weight_dir: {path} is not a plain file")
        return path.resolve()

    try:
        inside((folder := inside(root / weight_dir)) / "model.safetensors.index.json")
        for file in shards(folder):
            inside(file)
    except (OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ApiError(f"weight_dir: {describe(error)}", param="weight_dir") from error
    return folder
