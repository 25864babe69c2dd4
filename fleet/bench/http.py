"""`fleet serve` beside `vllm serve`, each with one engine, under the same OpenAI client."""

import asyncio
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import openai

from fleet import FleetError
from fleet.bench.measure import Result, compare, folder_of, paired, scratch
from fleet.config import load_config
from fleet.config.environment import LOOPBACK
from fleet.engine.environment import required_variables
from fleet.plan import make_plan

CONCURRENT, TOKENS, SECONDS = 64, 24, 1800
KINDS = {
    "chats with logprobs": {"logprobs": True},  # as a trainer asks, and the fleet always computes
    "chats": {},
    "streamed chats": {"stream": True},
}
VLLM_SERVE = "vllm.entrypoints.launchers.api_server.entry"
"""What `vllm serve` runs. That command fails in the CPU build, whose package has another name."""
ENGINE = {"max_model_len": 128, "kv_cache_memory_bytes": 1 << 28}
SHARED = "dtype", "generation_config", "worker_extension_cls", *ENGINE
"""The extension brings the fleet's repairs of vLLM, so that both sides run the same kernels."""


def measure() -> Iterator[Result]:
    model = str(folder_of("smollm2"))
    with scratch() as folder, ExitStack() as stack:
        config = {"model": model, "run_dir": str(folder / "run"), "pools": {"a": {}}}
        (file := folder / "serve.yaml").write_text(json.dumps(config | {"engine": ENGINE}))
        plan = make_plan(load_config(file))
        engine = plan.pools[0].engine
        flags = [f"--{name.replace('_', '-')}={engine[name]}" for name in SHARED]
        flags += ["--enforce-eager"] * bool(engine.get("enforce_eager"))
        variables = required_variables(plan) | {"VLLM_COMPUTE_NANS_IN_LOGITS": "0"}
        variables |= {"VLLM_HOST_IP": LOOPBACK, "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"TORCHDYNAMO_DISABLE": "1"} if engine.get("enforce_eager") else {}
        ours = stack.enter_context(_serving(["fleet", "serve", str(file)], {}, folder))
        theirs = stack.enter_context(
            _serving([VLLM_SERVE, f"--model={model}", *flags], variables, folder)
        )

        def one_round(options: Mapping[str, bool]) -> dict[str, float]:
            fleet, bare = (asyncio.run(_speed(url, model, options)) for url in (ours, theirs))
            return {"ratio": fleet / bare, "bare": bare}

        for name, options in KINDS.items():
            found = paired(partial(one_round, options), rounds=15)  # one round varies by a tenth
            speed, name = found["ratio"] * found["bare"], f"{CONCURRENT} {name} over HTTP, smollm2"
            yield compare(name, speed, "tokens/s", found["bare"], at_least=0.9)


@contextmanager
def _serving(arguments: list[str], variables: Mapping[str, str], folder: Path) -> Iterator[str]:
    """The first argument is a module."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *arguments, f"--host={LOOPBACK}", f"--port={port}"]
    url, deadline = f"http://{LOOPBACK}:{port}/v1", time.monotonic() + SECONDS
    with (
        open(log := folder / f"{port}.log", "wb") as output,
        subprocess.Popen(
            command, env={**os.environ, **variables}, stdout=output, stderr=output
        ) as server,
    ):
        try:
            while not _answers(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise FleetError(f"{arguments[0]} did not start: {log.read_text()[-1000:]}")
                time.sleep(1)
            yield url
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(60)
            server.kill()


def _answers(url: str) -> bool:
    with suppress(openai.APIConnectionError):
        return bool(openai.OpenAI(base_url=url, api_key="none", timeout=5).models.list().data)
    return False


async def _speed(url: str, model: str, options: Mapping[str, bool]) -> float:
    """Tokens per second. Every prompt is new, so that no cache has it."""

    async def ask() -> None:
        chat = [{"role": "user", "content": f"{random.randrange(10**6)} is"}]
        body = {"model": model, "messages": chat, "max_tokens": TOKENS, "ignore_eos": True}
        path = "/chat/completions"
        answer = await client.post(path, body={**body, **options}, cast_to=str)
        if '"finish_reason":"length"' not in answer:
            raise FleetError(f"a chat failed: {answer[-500:]}")

    async with openai.AsyncOpenAI(base_url=url, api_key="none", timeout=SECONDS) as client:
        began = time.perf_counter()
        await asyncio.gather(*(ask() for _ in range(CONCURRENT)))
        return CONCURRENT * TOKENS / (time.perf_counter() - began)
