"""The routes with which a trainer pauses the fleet, has it load a checkpoint, and resumes it."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fastapi import FastAPI, Request

from fleet import Fleet
from fleet.errors import describe
from fleet.server.protocol import ApiError, Json, api_errors, only, read_body
from fleet.sync.checkpoint import shards
from fleet.sync.delta_checkpoint import DeltaCheckpoint

NO_NCCL = (
    "this server takes weights only through files. Use SkyRL's weight_sync_backend=delta, "
    "or TRL through fleet.attach_trl"
)
MAX_NAME_CHARS = 1024

T = TypeVar("T")


class Updates:
    """Publishes, one at a time, what a trainer has written under the root."""

    def __init__(self, fleet: Fleet, root: Path | None, frozen: Sequence[str]) -> None:
        self._fleet, self._root, self._frozen, self._lock = fleet, root, frozen, asyncio.Lock()
        self._deltas: DeltaCheckpoint | None = None
        self._adapters: dict[int, str] = {}
        """The name of each version that is one."""
        self._coming: tuple[int, str] | None = None
        """While an adapter is published: the version before it, and its name."""
        self.model = fleet.model
        """The name of the weights that were last published here."""

    def name_of(self, version: int) -> str:
        """A rollout of a new version can end before its publish has returned."""
        before, coming = self._coming or (version, "")
        return coming if version > before else self._adapters.get(version, self._fleet.model)

    async def in_turn(self, work: Callable[..., T], *arguments: Any) -> T:
        async with self._lock:
            with api_errors():
                return await asyncio.to_thread(work, *arguments)

    def publish_folder(self, weight_dir: Any) -> Json:
        return self._publish(allowed_folder(weight_dir, self._root))

    def publish_adapter(self, name: Any, lora_path: Any) -> Json:
        from fleet.sync.saved_adapter import CONFIG, read_adapter  # PEFT is slow to import

        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARS):
            raise ApiError("lora_name: expected a name", param="lora_name")
        folder = allowed_folder(lora_path, self._root, "lora_path")
        _inside(folder / CONFIG, self._root, "lora_path")
        adapted = read_adapter(folder, self._fleet.checkpoint)
        self._coming = self._fleet.status().version, name
        try:
            answer = self._publish(adapted, reference=False, adapter_only=True)
            self._adapters[answer["weight_version"]] = self.model = name
        finally:
            self._coming = None
        return answer

    def forget_deltas(self) -> None:
        self._deltas = None

    def fetch_deltas(self, given: Json) -> DeltaCheckpoint:
        if "target_version" not in given:
            raise ApiError(NO_NCCL)
        inside = partial(_inside, root=self._root, param="sync_dir")
        folder = _under(given.get("sync_dir"), self._root, "sync_dir")
        self._deltas = self._deltas or DeltaCheckpoint(self._fleet.checkpoint, inside, self._frozen)
        self._deltas.advance(folder, given["target_version"])
        return self._deltas

    def publish_deltas(self, given: Json) -> Json:
        return self._publish(self.fetch_deltas(given).tensors)

    def _publish(self, weights: Any, **options: Any) -> Json:
        report, self.model = self._fleet.publish(weights, **options), self._fleet.model
        return {"status": "ok", "weight_version": report.version, "replicas": report.replicas}


def add_routes(app: FastAPI, updates: Updates, unpaused: asyncio.Event) -> None:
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
        given = only({"weight_dir", "update_info"}, await read_body(request))
        if isinstance(info := given.get("update_info"), dict):
            return await updates.in_turn(updates.publish_deltas, info)
        return await updates.in_turn(updates.publish_folder, given.get("weight_dir"))

    @app.post("/load_lora_adapter")
    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> Json:
        given = only({"lora_name", "lora_path", "load_inplace"}, await read_body(request))
        adapter = given.get("lora_name"), given.get("lora_path")
        return await updates.in_turn(updates.publish_adapter, *adapter)


def allowed_folder(given: Any, root: Path | None, param: str = "weight_dir") -> Path:
    """Only files under the root may be read, wherever links or an index file lead."""
    try:
        _inside(
            (folder := _under(given, root, param)) / "model.safetensors.index.json", root, param
        )
        for file in shards(folder):
            _inside(file, root, param)
    except (OSError, RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ApiError(f"{param}: {describe(error)}", param=param) from error
    return folder


def _under(given: Any, root: Path | None, param: str) -> Path:
    if root is None:
        raise ApiError("set serve.weights_root to allow updates", 403, "forbidden")
    if not (isinstance(given, str) and given) or "://" in given:
        raise ApiError(f"{param}: expected a path on the server's file system", param=param)
    return _inside(root / given, root, param)


def _inside(path: Path, root: Path | None, param: str) -> Path:
    if not (root and path.resolve().is_relative_to(root)):
        raise ApiError(f"{param}: it leads out of serve.weights_root", 403, "forbidden")
    if path.exists() and not (path.is_dir() or path.is_file()):  # a pipe would block for ever
        raise ApiError(f"{param}: {path} is not a plain file")
    return path.resolve()
