"""The app of `fleet serve`: it routes each protocol's queries to the fleet."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import anyio
import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from vllm.entrypoints.serve.engine.protocol import ModelCard, ModelList

from fleet import Fleet, ReplicaState, Rollout, Status
from fleet.config import Config
from fleet.server import generate, metrics, openai, skyrl, trainer, weights
from fleet.server.chat import Chats
from fleet.server.protocol import (
    MAX_BODY_BYTES,
    MAX_CHAT_BYTES,
    ApiError,
    Json,
    Query,
    api_errors,
    read_body,
    rollout_error,
)
from fleet.server.replies import ChatReply, CompletionReply, Reply
from fleet.types import PIECE

T = TypeVar("T")


def make_app(fleet: Fleet, config: Config, weights_root: Path | None) -> FastAPI:
    updates = weights.Updates(fleet, weights_root, config.weights.frozen)
    app, tokenizer = FastAPI(openapi_url=None), fleet.tokenizer
    service = Service(fleet, config, updates.name_of)
    app.state.stopping, chats = service.stopping, Chats(fleet, config.serve)
    chat_reply = partial(ChatReply, chats=chats)
    protocols: dict[str, tuple[Callable[[Json], Query], Callable[..., Reply], int]] = {
        "/v1/completions": (openai.parse_completion, CompletionReply, MAX_BODY_BYTES),
        "/v1/chat/completions": (openai.parse_chat, chat_reply, MAX_CHAT_BYTES),
        "/inference/v1/generate": (generate.parse_generate, generate.GenerateReply, MAX_BODY_BYTES),
        "/skyrl/v1/generate": (generate.parse_generate, skyrl.RoutedReply, MAX_BODY_BYTES),
    }

    def status() -> Status:
        with api_errors():
            return fleet.status()

    @app.get("/health")
    def health() -> Json:
        if (now := status()).halted:
            raise ApiError(now.halted, 503, "unavailable")
        serving = sum(replica.state is ReplicaState.SERVING for replica in now.replicas)
        paused = not service.unpaused.is_set()
        return {"weight_version": now.version, "serving": serving, "paused": paused}

    @app.get("/v1/models")
    def models() -> Json:
        names = dict.fromkeys([updates.model, fleet.model])  # a resumed trainer looks for the base
        longest = status().max_model_len(config.serve.pool)
        cards = [ModelCard(id=name, max_model_len=longest) for name in names]
        return dict(ModelList(data=cards).model_dump())

    @app.get("/metrics")
    def load() -> Response:
        return metrics.of(status(), config.serve.pool)

    async def respond(request: Request) -> Response:
        parse, reply_type, limit = protocols[request.scope["route"].path]
        body = await read_body(request, limit)
        if (model := body.get("model") or None) not in (None, fleet.model, updates.model):
            raise _not_served(updates.model)
        body = {"session_id": request.headers.get("x-session-id")} | body

        def begin() -> tuple[Query, Reply]:
            query = replace(parse(body), model=model)
            return query, reply_type(query, model or updates.model, tokenizer)

        with api_errors():
            query, reply = await asyncio.to_thread(begin)  # a chat's images take a while
        if not query.stream:
            whole = await _while_connected(request, service.whole(query, reply))
            return Response(whole, media_type="application/json")
        first = await _while_connected(request, anext(events := service.events(query, reply)))
        return StreamingResponse(_beginning_with(first, events), media_type="text/event-stream")

    for route in protocols:
        app.post(route)(respond)
    trainer.add_routes(app, fleet, chats, config.serve.pool)
    weights.add_routes(app, updates, service.unpaused)
    skyrl.add_routes(app, updates)

    @app.exception_handler(ApiError)
    def refused(_: Request, error: ApiError) -> Response:
        return JSONResponse(error.body, error.status)

    @app.exception_handler(ClientDisconnect)
    def abandoned(*_: object) -> Response:
        return Response(status_code=499)  # which nobody reads

    return app


class Service:
    """Runs a query on the fleet, and encodes the reply whole or as server-sent events."""

    def __init__(self, fleet: Fleet, config: Config, name_of: Callable[[int], str]) -> None:
        self._name_of, self._timeout = name_of, config.timeouts.rollout
        self._stream = fleet.multiplexed(config.serve.pool)
        self.unpaused, self.stopping = asyncio.Event(), asyncio.Event()
        self.unpaused.set()

    async def whole(self, query: Query, reply: Reply) -> bytes:
        choices = {index: rollout async for index, rollout in self._choices(query, reply)}
        return await _encoded(lambda: reply.usage(choices) | reply.of(choices))

    async def events(self, query: Query, reply: Reply) -> AsyncGenerator[bytes]:
        """An error before the first event is raised, since the response can still have a status."""
        choices, has_begun = dict[int, Rollout](), False
        try:
            async with aclosing(self._choices(query, reply)) as arriving:
                async for index, rollout in arriving:
                    has_begun = True
                    if rollout.finish_reason == PIECE:  # too small to be worth a thread
                        yield _event(msgspec.json.encode(reply.event(index, rollout)))
                    else:
                        choices[index] = rollout
                        yield _event(await _encoded(partial(reply.event, index, rollout)))
            if query.usage:
                yield _event(msgspec.json.encode(reply.usage(choices)))
        except ApiError as error:
            if not has_begun:
                raise
            yield _event(msgspec.json.encode(error.body))
        yield _event(b"[DONE]")

    async def _choices(self, query: Query, reply: Reply) -> AsyncGenerator[tuple[int, Rollout]]:
        """After a failure the rest still finish, so that each is counted. Then it is raised."""
        await self._until_unpaused()
        failures = []
        with api_errors():
            stream = self._stream(reply.prompts, query.sampling, query.in_pieces)
            async with aclosing(stream):
                while pair := await self._unless_stopped(anext(stream, None)):
                    index, rollout = pair
                    names = set(map(self._name_of, set(rollout.weight_versions)))
                    if rollout.error:
                        failures.append(rollout_error(index, rollout))
                    elif query.model and (others := names - {query.model}):
                        failures.append(_not_served(others.pop()))
                    elif not failures:
                        yield index, rollout
        if failures:
            raise min(failures, key=lambda failure: failure.status)  # a 4xx is not retried

    async def _until_unpaused(self) -> None:
        try:
            if not self.unpaused.is_set():
                await self._unless_stopped(asyncio.wait_for(self.unpaused.wait(), self._timeout))
        except TimeoutError:
            raise ApiError(f"paused for more than {self._timeout:g} s", 503, "paused") from None

    async def _unless_stopped(self, work: Awaitable[T]) -> T:
        working, stopping = asyncio.ensure_future(work), asyncio.create_task(self.stopping.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise ApiError("the server is stopping", 503, "unavailable")
            return working.result()
        finally:
            stopping.cancel()
            if working.cancel():  # its generator cannot be closed while it runs
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([working])


def _not_served(served: str) -> ApiError:
    return ApiError(f"the model here is {served}", 404, "model_not_found", param="model")


async def _encoded(shape: Callable[[], Json]) -> bytes:
    """A large reply takes seconds, in which other clients must be served."""
    return await asyncio.to_thread(lambda: msgspec.json.encode(shape()))


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"


async def _while_connected(request: Request, work: Awaitable[bytes]) -> bytes:
    """Cancelling the work frees its requests in the engines."""

    async def disconnected() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(disconnected())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


async def _beginning_with(first: bytes, rest: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
    async with aclosing(rest):
        yield first
        async for event in rest:
            yield event
