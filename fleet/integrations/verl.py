"""verl's rollout engine `fleet`. verl loads this file as a plugin.

verl needs an older transformers than the fleet, so this runs in verl's environment. It speaks to
`fleet serve` over HTTP, and imports nothing of the fleet's that has a dependency.
"""

import asyncio
import base64
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import numpy as np
import ray
import torch
from safetensors.torch import save_file
from verl.workers.rollout import base, replica

from fleet.errors import ConfigError, FleetError

NAME = "fleet"
ACTOR = "fleet-verl-client"
DEFAULT_URL = "http://127.0.0.1:8000"
SHARD_BYTES = 2 << 30
CONNECT_SECONDS, ANSWER_SECONDS = 60, 24 * 3600  # the fleet's own deadlines end a request sooner
ONLY_HYBRID = "the fleet has GPUs of its own, so use verl's hybrid engine, as it does by default"

NamedTensors = Iterable[tuple[str, torch.Tensor]]


class Client:
    """The one Ray actor of a verl job that talks to the fleet. It knows each version's step."""

    def __init__(self, url: str, token: str | None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._steps: dict[int, int | None] = {}
        self._publishing = asyncio.Lock()

    async def open(self, config: Any) -> None:
        self._config = config
        timeout = aiohttp.ClientTimeout(ANSWER_SECONDS, sock_connect=CONNECT_SECONDS)
        # A connection that is kept may be closed just as it is used, and nothing here is retried.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._http = aiohttp.ClientSession(
            headers=self._headers, timeout=timeout, connector=connector
        )
        await self._ask("GET", "/health")

    async def generate(
        self, prompt_ids: list[int], sampling_params: dict[str, Any], request_id: str, **media: Any
    ) -> replica.TokenOutput:
        if given := [name for name, value in media.items() if value]:
            raise FleetError(f"the fleet takes only token ids from verl, and no {given[0]}")
        if sampling_params.get("prompt_logprobs") is not None:
            raise FleetError("the fleet scores no prompts for verl, so it cannot be its teacher")
        config, params = self._config, dict(sampling_params)
        room = config.prompt_length + config.response_length - len(prompt_ids)
        longest = params.pop("max_new_tokens", max(1, min(config.response_length, room)))
        wants_logprobs = params.pop("logprobs", False)
        params = {"max_tokens": longest, "ignore_eos": config.ignore_eos, "logprobs": 0} | params
        body = {"token_ids": list(map(int, prompt_ids)), "sampling_params": params}
        (choice,) = (await self._ask("POST", "/inference/v1/generate", body))["choices"]
        first, last = [await self._step_of(choice["weight_versions"][end]) for end in (0, -1)]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        return replica.TokenOutput(
            token_ids=choice["token_ids"],
            log_probs=logprobs if wants_logprobs else None,
            routed_experts=_routing(choice) if config.enable_rollout_routing_replay else None,
            stop_reason="completed",
            extra_fields={
                "global_steps": last,
                "min_global_steps": first,
                "max_global_steps": last,
            },
        )

    async def publish(self, folder: str, step: int | None) -> None:
        async with self._publishing:
            answer = await self._ask("POST", "/update_weights", {"weight_dir": folder})
            self._steps[answer["weight_version"]] = step

    async def _step_of(self, version: int) -> int | None:
        if version not in self._steps:
            async with self._publishing:  # a rollout can overtake the answer to its publish
                if version not in self._steps:
                    raise FleetError(f"the fleet serves version {version}, which is not verl's")
        return self._steps[version]

    async def _ask(self, method: str, route: str, body: object = None) -> Any:
        try:
            async with self._http.request(method, self._url + route, json=body) as response:
                if not response.ok:
                    raise FleetError(f"the fleet answered {route} with {await response.text()}")
                return await response.json()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise FleetError(f"cannot reach `fleet serve` at {self._url}: {error!r}") from None


def _routing(choice: Mapping[str, Any]) -> Any:
    if not (routed := choice.get("routed_experts")):
        raise FleetError("to replay routing, set the fleet's engine.enable_return_routed_experts")
    data = bytearray(base64.b64decode(routed["data"]))
    return np.frombuffer(data, routed["dtype"]).reshape(routed["shape"])


class Replica(replica.RolloutReplica):
    """verl makes several. They share one client, and have no engine to wake or to put to sleep."""

    async def launch_servers(self) -> None:
        url = _settings(self.config).get("url", DEFAULT_URL)
        actor = ray.remote(Client).options(
            name=ACTOR, get_if_exists=True, num_cpus=0, max_concurrency=1 << 20
        )
        client: Any = actor.remote(url, os.environ.get("FLEET_TOKEN"))
        if not self.replica_rank:
            await client.open.remote(self.config)
        self._server_handle, self._server_address = client, urlsplit(url).netloc

    async def init_standalone(self) -> None:
        raise ConfigError(ONLY_HYBRID)

    async def init_colocated(self, resource_pool: object) -> None:
        raise ConfigError(ONLY_HYBRID)


class Rollout(base.BaseRollout):
    """In each worker of the trainer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._root = Path(_settings(self.config)["weights_root"]).expanduser().resolve()

    async def update_weights(
        self, weights: NamedTensors, global_steps: int | None = None, **options: Any
    ) -> None:
        if options.get("peft_config"):
            raise ConfigError("verl sends the fleet no adapters: set model.lora.merge=True")
        if torch.distributed.is_initialized() and torch.distributed.get_rank():
            for _ in weights:  # gathering a tensor takes every rank
                pass
            return
        self._root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="verl-", dir=self._root) as folder:
            _save(weights, Path(folder))
            for path in Path(folder), *Path(folder).iterdir():  # the server may be another user's
                shutil.copymode(self._root, path)
            # By its name alone, since the server may have the root under another path.
            await ray.get_actor(ACTOR).publish.remote(Path(folder).name, global_steps)

    async def resume(self, tags: list[str]) -> None:
        pass

    async def release(self) -> None:
        pass


def _save(weights: NamedTensors, folder: Path) -> None:
    shard, nbytes, count = {}, 0, 0
    for name, tensor in weights:
        shard[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if (nbytes := nbytes + tensor.nbytes) >= SHARD_BYTES:
            save_file(shard, folder / f"{count:05d}.safetensors")
            shard, nbytes, count = {}, 0, count + 1
    save_file(shard, folder / f"{count:05d}.safetensors")


def _settings(config: Any) -> Mapping[str, str]:
    given: Mapping[str, str] = config.engine_kwargs.get(NAME) or {}
    key = f"actor_rollout_ref.rollout.engine_kwargs.{NAME}"
    if unknown := sorted(set(given) - {"url", "weights_root"}):
        raise ConfigError(f"{key}.{unknown[0]}: the settings are url and weights_root")
    if "weights_root" not in given:
        raise ConfigError(f"{key}.weights_root: give the folder of the fleet's serve.weights_root")
    return given


replica.RolloutReplicaRegistry.register(NAME, lambda: Replica)
base._ROLLOUT_REGISTRY[NAME, "async"] = f"{__name__}.Rollout"  # verl has no function for this one
