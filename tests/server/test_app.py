"""The routes over a scripted fleet. test_live_serve.py has them over real engines."""

import asyncio
import base64
import io
from dataclasses import replace
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from fleet import ErrorKind, Rollout, Status
from fleet.config import Config, Timeouts
from fleet.profiles.kimi_k3.miniature import byte_tokenizer
from fleet.server.app import make_app

pytestmark = [pytest.mark.contract, pytest.mark.anyio]

TOKENIZER = byte_tokenizer(320)
HALF, OTHER_HALF = TOKENIZER("é").input_ids
SOUND = Rollout(
    prompt_ids=[1, 2],
    token_ids=[HALF],
    logprobs=[-9.0],
    top_logprobs=[{OTHER_HALF: -0.1}],
    weight_versions=[3],
    finish_reason="length",
    routed_experts=np.arange(4, dtype=np.uint8).reshape(2, 1, 2),
)


def client(*rollouts, halted=None):
    async def stream(*_, **__):
        for pair in enumerate(rollouts):
            yield pair

    status = Status(version=3, step=4, replicas=[], halted=halted)
    fleet = SimpleNamespace(model="m", tokenizer=TOKENIZER, status=lambda: status)
    fleet.multiplexed = lambda _: stream
    app = make_app(fleet, Config(timeouts=Timeouts(rollout=0.5)), None)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


async def test_parts_of_characters_keep_their_own_logprobs():
    answer = await client(SOUND).post("/v1/completions", json={"prompt": "a", "logprobs": 1})
    (choice,) = answer.json()["choices"]
    top = {f"token_id:{OTHER_HALF}": -0.1, f"token_id:{HALF}": -9.0}
    assert choice["logprobs"]["top_logprobs"] == [top]
    routed = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    assert np.array_equal(routed, SOUND.routed_experts)


async def test_a_later_turn_gets_only_the_routing_that_it_lacks():
    body = {"token_ids": [1, 2], "sampling_params": {"routed_experts_prompt_start": 1}}
    answer = await client(SOUND).post("/inference/v1/generate", json=body)
    routing = answer.json()["choices"][0]["routed_experts"]
    assert (base64.b64decode(routing["data"]), routing["shape"]) == (bytes([2, 3]), [1, 1, 2])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_non_finite_choice_outranks_one_that_a_client_would_try_again(stream):
    failed = [replace(SOUND, error=kind) for kind in (ErrorKind.REPLICA_LOST, ErrorKind.NON_FINITE)]
    answer = await client(*failed).post("/v1/completions", json={"prompt": "a", "stream": stream})
    assert (answer.status_code, answer.json()["error"]["type"]) == (422, "non_finite")


async def test_a_pause_holds_requests_until_it_ends_or_they_time_out():
    http = client(SOUND)
    await http.post("/pause")
    assert (await http.post("/v1/completions", json={"prompt": "a"})).status_code == 503
    held = asyncio.create_task(http.post("/v1/completions", json={"prompt": "a"}))
    await http.post("/resume")
    assert (await held).json()["weight_version"] == 3


async def test_a_fleet_that_has_stopped_is_not_healthy():
    answer = await client(halted="no replica is left").get("/health")
    assert (answer.status_code, answer.json()["error"]["message"]) == (503, "no replica is left")


async def test_a_body_that_stalls_is_refused(monkeypatch):
    async def stalling():
        yield b'{"prompt": '
        await asyncio.sleep(2)
        yield b'"a"}'

    monkeypatch.setattr("fleet.server.protocol.READ_SECONDS", 0.05)
    answer = await client(SOUND).post("/v1/completions", content=stalling())
    assert (answer.status_code, "did not arrive" in answer.text) == (408, True)
