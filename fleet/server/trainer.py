"""The routes that generate nothing: tokenizing, a session's tokens, and a trainer's records."""

import asyncio
from functools import partial
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response

from fleet import Fleet, Reward, Rollout
from fleet.server.chat import Chats, Conversation
from fleet.server.openai import CHAT, parse_chat
from fleet.server.protocol import MAX_CHAT_BYTES, ApiError, Json, api_errors, only, read_body


class Log(msgspec.Struct, forbid_unknown_fields=True):
    metrics: dict[str, float | None] = {}
    """JSON has no NaN, so null stands for it."""
    rewards: dict[str, float | Reward | None] = {}


def add_routes(app: FastAPI, fleet: Fleet, chats: Chats, pool: str | None) -> None:
    def tokenized(body: Json) -> Json:
        if "messages" in body:
            turn = {"add_generation_prompt", "continue_final_message", "add_special_tokens"}
            chat = parse_chat(only(CHAT | turn, body)).chat
            assert chat
            ids = Conversation(chat, chats).token_ids()
        elif isinstance(text := only({"prompt", "add_special_tokens"}, body).get("prompt"), str):
            bare = partial(fleet.template.tokenize, add_special_tokens=False)
            ids = (bare if body.get("add_special_tokens") is False else fleet.template.encode)(text)
        else:
            raise ApiError("give a prompt of text, or messages", param="prompt")
        limit = fleet.status().max_model_len(pool)
        return {"count": len(ids), "max_model_len": limit, "tokens": list(ids)}

    def detokenized(body: Json) -> Json:
        ids, known = only({"tokens"}, body).get("tokens"), range(len(fleet.tokenizer))
        if not (isinstance(ids, list) and all(type(one) is int and one in known for one in ids)):
            raise ApiError(f"tokens: expected a list of ids below {len(known):,}", param="tokens")
        return {"prompt": fleet.tokenizer.decode(ids)}

    def logged(body: Json) -> Json:
        log = msgspec.convert(body, Log)
        rollouts = (Rollout(id=name, prompt_ids=[]) for name in log.rewards)
        fleet.log_rewards(rollouts, log.rewards.values())  # first, since only it can be refused
        fleet.log({name: float("nan") if v is None else v for name, v in log.metrics.items()})
        return {"status": "ok"}

    async def answered(work: Any, *arguments: object) -> Response:
        with api_errors():
            encoded = await asyncio.to_thread(lambda: msgspec.json.encode(work(*arguments)))
        return Response(encoded, media_type="application/json")

    routes = {"/tokenize": tokenized, "/detokenize": detokenized, "/log": logged}

    async def post(request: Request) -> Response:
        work = routes[request.scope["route"].path]
        return await answered(work, await read_body(request, MAX_CHAT_BYTES))

    for route in routes:
        app.post(route)(post)

    @app.get("/sessions/{name:path}")
    async def session(name: str) -> Response:
        return await answered(chats.sessions.read, name)
