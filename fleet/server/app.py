"""The routes."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect
from vllm.entrypoints.serve.engine.protocol import ModelCard, ModelList

from fleet import ReplicaState, Status
from fleet.server import answers, orders
from fleet.server.answers import Json
from fleet.server.refusals import Refusal, refusing
from fleet.server.service import Service

MAX_BODY_BYTES = 16 << 20
READ_SECONDS = 120
GENERATING = {
    "/v1/completions": (orders.completion, answers.Completion),
    "/v1/chat/completions": (orders.chat, answers.Chat),
    "/inference/v1/generate": (orders.generate, answers.Generation),
}


def make_app(service: Service) -> FastAPI:
    app, fleet = FastAPI(openapi_url=None), service.fleet
    tokenizer = fleet.tokenizer

    def status() -> Status:
        with refusing():
            return fleet.status()

    @app.get("/health")
    def health() -> Json:
        if (now := status()).halted:
            raise Refusal(now.halted, 503, "unavailable")
        serving = sum(replica.state is ReplicaState.SERVING for replica in now.replicas)
        return {
            "weight_version": now.version,
            "serving": serving,
            "paused": not service.open.is_set(),
        }

    @app.get("/v1/models")
    def models() -> Json:
        card = ModelCard(id=fleet.model, max_model_len=status().max_model_len(service.pool))
        return dict(ModelList(data=[card]).model_dump())

    async def generate(request: Request) -> Response:
        body, (read, shape) = await _body(request), GENERATING[request.scope["route"].path]
        if body.get("model") not in (None, "", fleet.model):
            raise Refusal(f"the model here is {fleet.model}", 404, "model_not_found", param="model")
        with refusing():
            order = read(body)
        answer = shape(order, fleet.model, tokenizer)
        if not order.stream:
            whole = await _while_connected(request, service.whole(order, answer))
            return Response(whole, media_type="application/json")
        first = await _while_connected(request, anext(events := service.events(order, answer)))
        return StreamingResponse(_beginning_with(first, events), media_type="text/event-stream")

    for route in GENERATING:
        app.post(route)(generate)

    @app.post("/pause")
    async def pause(request: Request) -> Json:
        given = {**request.query_params, **await _body(request)}
        orders.only({"clear_cache"}, given, mode="keep")  # a reload clears it regardless
        service.open.clear()
        return {"status": "paused"}

    @app.post("/resume")
    async def resume() -> Json:
        service.open.set()
        return {"status": "resumed"}

    @app.post("/update_weights")
    async def update_weights(request: Request) -> Json:
        given = orders.only({"weight_dir"}, await _body(request))
        return await service.update(given.get("weight_dir"))

    @app.exception_handler(Refusal)
    def refused(_: Request, refusal: Refusal) -> Response:
        return JSONResponse(refusal.body, refusal.status)

    @app.exception_handler(ClientDisconnect)
    def abandoned(*_: object) -> Response:
        return Response(status_code=499)  # which nobody reads

    return app


async def _body(request: Request) -> Json:
    too_large = Refusal(f"a request is limited to {MAX_BODY_BYTES >> 20} MiB", 413, "too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
        return msgspec.json.decode(data or b"{}", type=dict[str, Any])
    except TimeoutError:
        raise Refusal(f"the body did not arrive within {READ_SECONDS} s", 408) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Refusal(f"the body must be a JSON object: {error}") from None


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
