"""One vLLM engine, speaking in rollouts and weight versions."""

import asyncio
import itertools
import os
from pathlib import Path
from typing import Any

from vllm import AsyncEngineArgs, RequestOutput, SamplingParams
from vllm.distributed.weight_transfer.base import (
    WeightTransferInitRequest,
    WeightTransferUpdateRequest,
)
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from fleet.engine import canary, lora, plugin
from fleet.engine.hardware import on_sm100
from fleet.engine.outputs import mend_text, to_rollout, to_sample
from fleet.engine.protocol import Findings, Image, Request
from fleet.errors import RequestRefused, describe
from fleet.plan import PoolPlan
from fleet.profiles import PROFILES
from fleet.sync import adapter
from fleet.types import MAX_TOP_LOGPROBS, ErrorKind, Rollout

REFUSALS = (VLLMClientError, GracefulHTTPError)  # they fail a request, and the engine is sound
CHECKPOINT: dict[str, Any] = {"paths": {}, "manifest": {}, "digests": {}}
CANARY = SamplingParams(
    output_kind=RequestOutputKind.FINAL_ONLY,
    max_tokens=canary.TOKENS,
    temperature=0,
    logprobs=MAX_TOP_LOGPROBS,
    ignore_eos=True,
    detokenize=False,
)


class Engine:
    def __init__(self, llm: AsyncLLM) -> None:
        self.llm = llm
        self._request_ids = map(str, itertools.count())
        self._version = 0
        self._adapter: LoRARequest | None = None
        self._oldest: dict[str, int] = {}
        """For each request in flight, the version of its first token."""
        self._interrupted: set[str] = set()
        self.max_model_len: int = llm.model_config.max_model_len

    @classmethod
    async def start(cls, model: Path, pool: PoolPlan, lora_rank: int = 0) -> "Engine":
        plugin.register()
        arguments = engine_arguments(pool) | (lora.engine_arguments(lora_rank) if lora_rank else {})
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(model), **arguments))
        await llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info={}))
        await llm.update_weight_version("0")
        return cls(llm)

    async def watch(self, *, waive_deferral: bool) -> Findings:
        """Begin the lifecycle audit."""
        return Findings.of_ranks(await self.collective_rpc("fleet_watch", waive_deferral))

    async def adaptable(self) -> tuple[str, ...]:
        return tuple((await self.collective_rpc("fleet_adaptable"))[0])

    async def generate(self, request: Request) -> Rollout:
        begun, sampling, name = request.begun, request.sampling, next(self._request_ids)
        self._oldest[name] = begun.weight_versions[0] if begun.token_ids else self._version
        try:
            async with asyncio.timeout(request.timeout):  # vLLM aborts a cancelled request
                output = await self._run(
                    name,
                    begun.prompt_ids + begun.token_ids,
                    max_tokens=int(sampling.max_tokens) - len(begun.token_ids),
                    temperature=float(sampling.temperature),
                    top_p=float(sampling.top_p),
                    top_k=int(sampling.top_k),
                    seed=request.seed,
                    stop=list(sampling.stop),
                    stop_token_ids=list(sampling.stop_token_ids),
                    ignore_eos=bool(sampling.ignore_eos),
                    logprobs=int(sampling.top_logprobs),
                )
        except TimeoutError:
            error, detail = ErrorKind.TIMEOUT, f"unfinished after {request.timeout:g} s"
        except REFUSALS as refusal:
            error, detail = ErrorKind.ENGINE_ERROR, describe(refusal)
        else:
            rollout = to_rollout(begun, output, sampling, interrupted=name in self._interrupted)
            return mend_text(rollout, sampling.stop, self._decode) if begun.token_ids else rollout
        finally:
            del self._oldest[name]
            self._interrupted.discard(name)
        return Rollout(prompt_ids=begun.prompt_ids, error=error, error_detail=detail)

    async def interrupt(self, oldest: int) -> None:
        names = [name for name, version in self._oldest.items() if version >= oldest]
        self._interrupted.update(names)
        await self.llm.abort(names)

    async def score(self, token_ids: list[int]) -> list[float]:
        # vLLM takes no prompt of the full length, so the last token is scored as a candidate
        # for the next one. Greedy sampling leaves its logprob raw.
        *prompt, last = token_ids
        try:
            output = await self._run(
                next(self._request_ids),
                prompt,
                max_tokens=1,
                temperature=0,
                prompt_logprobs=0,
                logprob_token_ids=[last],
            )
        except REFUSALS as refusal:
            raise RequestRefused(f"the engine refused a sequence: {describe(refusal)}") from None
        positions = [*output.prompt_logprobs, *output.outputs[0].logprobs][1:]
        return [at[token].logprob for at, token in zip(positions, token_ids[1:], strict=True)]

    async def reload(self, version: int, image: Image | None) -> Findings:
        if not image:
            return await self._load(version, CHECKPOINT)
        if not os.path.exists(next(iter(image.paths.values()))):  # it would cost the engine
            raise RequestRefused("its node's weight store was lost")
        entries = {name: [*entry] for name, entry in image.manifest.items()}
        update = {"paths": image.paths, "manifest": entries, "digests": image.digests}
        return await self._load(version, update | {"scrambled": image.scrambled})

    async def scramble(self) -> Findings:
        """Load weights that differ from the checkpoint's in every tensor, and are no version."""
        return await self._load(-1, CHECKPOINT | {"scrambled": True})

    async def _load(self, version: int, update: dict[str, Any]) -> Findings:
        """On failure the engine stays paused: vLLM would resume on half-loaded weights."""
        await self.llm.pause_generation(mode="abort", clear_cache=True)  # KV is per version
        await self.collective_rpc("fleet_before_load")
        await self.llm.start_weight_update()
        await self.llm.update_weights(WeightTransferUpdateRequest(update_info=update))
        await self.llm.finish_weight_update(str(version))
        self._version = version
        self._adapter = lora.REQUEST if any(map(adapter.is_factor, update["manifest"])) else None
        findings = Findings.of_ranks(await self.collective_rpc("fleet_after_load"))
        await self.llm.resume_generation()
        return findings

    async def probe(self) -> canary.Probe:
        """As one batch, so that like replicas round alike."""
        room = max(1, self.max_model_len - canary.TOKENS)
        prompts = [self.llm.get_tokenizer().encode(text)[:room] for text in canary.PROMPTS]
        await self.llm.pause_generation(mode="keep", clear_cache=False)
        queues = [
            await self.llm.add_request(
                next(self._request_ids), tokens_input(prompt), CANARY, lora_request=self._adapter
            )
            for prompt in prompts
        ]
        await self.llm.resume_generation()
        return [to_sample(p, await queue.get()) for p, queue in zip(prompts, queues, strict=True)]

    async def ping(self) -> None:
        await self.llm.check_health()
        if self.llm.get_num_unfinished_requests():  # idle ranks would spin for a while after it
            await self.collective_rpc("fleet_ping")

    async def collective_rpc(self, method: Any, *args: Any) -> list[Any]:
        return list(await self.llm.collective_rpc(method, args=args))

    def stop(self) -> None:
        self.llm.shutdown()

    def _decode(self, token_ids: list[int]) -> str:
        return str(self.llm.get_tokenizer().decode(token_ids, skip_special_tokens=True))

    async def _run(self, name: str, prompt_ids: list[int], **sampling: Any) -> RequestOutput:
        params = SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY, **sampling)
        stream = self.llm.generate(
            tokens_input(prompt_ids), params, name, lora_request=self._adapter
        )
        return [output async for output in stream][-1]


def engine_arguments(pool: PoolPlan) -> dict[str, Any]:
    """The plan's arguments, completed for the hardware that the replica landed on."""
    return pool.engine | (PROFILES[pool.profile].sm100 if on_sm100() else {})
