"""One vLLM engine, speaking in rollouts and weight versions."""

import asyncio
import itertools
import math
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
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from fleet.engine import canary, plugin
from fleet.engine.hardware import on_sm100
from fleet.engine.protocol import Findings, Image, Request
from fleet.errors import RequestRefused, describe
from fleet.plan import PoolPlan
from fleet.profiles import PROFILES
from fleet.rollout import ErrorKind, Rollout

REFUSALS = (VLLMClientError, GracefulHTTPError)  # they fail a request, and the engine is sound
CANARY = SamplingParams(
    output_kind=RequestOutputKind.FINAL_ONLY,
    max_tokens=canary.TOKENS,
    temperature=0,
    logprobs=canary.CANDIDATES,
    ignore_eos=True,
    detokenize=False,
)


class Engine:
    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm
        self._request_ids = map(str, itertools.count())
        self.max_model_len: int = llm.model_config.max_model_len

    @classmethod
    async def start(cls, model: Path, pool: PoolPlan) -> "Engine":
        plugin.register()
        arguments = engine_arguments(pool)
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(model), **arguments))
        await llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info={}))
        await llm.update_weight_version("0")
        return cls(llm)

    async def watch(self, *, waive_deferral: bool) -> Findings:
        """Begin the lifecycle audit."""
        return Findings.of_ranks(await self.collective_rpc("fleet_watch", waive_deferral))

    async def generate(self, request: Request) -> Rollout:
        sampling = request.sampling
        try:
            async with asyncio.timeout(request.timeout):  # vLLM aborts a cancelled request
                output = await self._run(
                    request.prompt_ids,
                    max_tokens=int(sampling.max_tokens),
                    temperature=float(sampling.temperature),
                    top_p=float(sampling.top_p),
                    top_k=int(sampling.top_k),
                    seed=request.seed,
                    stop=list(sampling.stop),
                    stop_token_ids=list(sampling.stop_token_ids),
                    ignore_eos=bool(sampling.ignore_eos),
                    logprobs=0,
                )
        except TimeoutError:
            error, detail = ErrorKind.TIMEOUT, f"unfinished after {request.timeout:g} s"
        except REFUSALS as refusal:
            error, detail = ErrorKind.ENGINE_ERROR, describe(refusal)
        else:
            return to_rollout(request.prompt_ids, output)
        return Rollout(prompt_ids=request.prompt_ids, error=error, error_detail=detail)

    async def score(self, token_ids: list[int]) -> list[float]:
        # vLLM takes no prompt of the full length, so the last token is scored as a candidate
        # for the next one. Greedy sampling leaves its logprob raw.
        *prompt, last = token_ids
        try:
            output = await self._run(
                prompt, max_tokens=1, temperature=0, prompt_logprobs=0, logprob_token_ids=[last]
            )
        except REFUSALS as refusal:
            raise RequestRefused(f"the engine refused a sequence: {describe(refusal)}") from None
        positions = [*output.prompt_logprobs, *output.outputs[0].logprobs][1:]
        return [at[token].logprob for at, token in zip(positions, token_ids[1:], strict=True)]

    async def reload(self, version: int, image: Image | None) -> Findings:
        """On failure the engine stays paused: vLLM would resume on half-loaded weights."""
        update: dict[str, Any] = {"path": None, "manifest": {}, "digests": {}}
        if image:
            if not os.path.exists(image.path):  # found in a worker, it would cost the engine
                raise RequestRefused("its node's weight store was lost")
            entries = {name: [*entry] for name, entry in image.manifest.items()}
            update = {"path": image.path, "manifest": entries, "digests": image.digests}
        await self._llm.pause_generation(mode="abort", clear_cache=True)  # KV is per version
        await self.collective_rpc("fleet_before_load")
        await self._llm.start_weight_update()
        await self._llm.update_weights(WeightTransferUpdateRequest(update_info=update))
        await self._llm.finish_weight_update(str(version))
        findings = Findings.of_ranks(await self.collective_rpc("fleet_after_load"))
        await self._llm.resume_generation()
        return findings

    async def probe(self) -> canary.Probe:
        """As one batch, so that like replicas round alike."""
        room = max(1, self.max_model_len - canary.TOKENS)
        prompts = [self._llm.get_tokenizer().encode(text)[:room] for text in canary.PROMPTS]
        await self._llm.pause_generation(mode="keep", clear_cache=False)
        queues = [
            await self._llm.add_request(next(self._request_ids), tokens_input(prompt), CANARY)
            for prompt in prompts
        ]
        await self._llm.resume_generation()
        return [to_sample(p, await queue.get()) for p, queue in zip(prompts, queues, strict=True)]

    async def ping(self) -> None:
        await self._llm.check_health()
        if self._llm.get_num_unfinished_requests():  # idle ranks would spin for a while after it
            await self.collective_rpc("fleet_ping")

    async def collective_rpc(self, method: Any, *args: Any) -> list[Any]:
        return list(await self._llm.collective_rpc(method, args=args))

    def stop(self) -> None:
        self._llm.shutdown()

    async def _run(self, prompt_ids: list[int], **sampling: Any) -> RequestOutput:
        params = SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY, **sampling)
        stream = self._llm.generate(tokens_input(prompt_ids), params, next(self._request_ids))
        return [output async for output in stream][-1]


def engine_arguments(pool: PoolPlan) -> dict[str, Any]:
    """The plan's arguments, completed for the hardware that the replica landed on."""
    return pool.engine | (PROFILES[pool.profile].sm100 if on_sm100() else {})


def to_sample(prompt_ids: list[int], output: RequestOutput) -> canary.Sample:
    rollout, positions = to_rollout(prompt_ids, output), output.outputs[0].logprobs
    candidates = [{token: entry.logprob for token, entry in at.items()} for at in positions]
    return canary.Sample(
        prompt_ids, rollout.token_ids, candidates, rollout.weight_versions, bool(rollout.error)
    )


def to_rollout(prompt_ids: list[int], output: RequestOutput) -> Rollout:
    completion = output.outputs[0]
    token_ids = list(completion.token_ids)
    logprobs = [at[token].logprob for at, token in zip(completion.logprobs, token_ids, strict=True)]
    # vLLM's flag sees NaN anywhere in the logits but no infinity, hence both checks.
    first_bad = next((i for i, value in enumerate(logprobs) if not math.isfinite(value)), None)
    error = detail = None
    if first_bad is not None:
        error, detail = ErrorKind.NON_FINITE, f"token {first_bad} has logprob {logprobs[first_bad]}"
    elif output.metrics.is_corrupted:
        error, detail = ErrorKind.NON_FINITE, "the engine saw NaN in the logits"
    elif completion.finish_reason not in ("stop", "length"):
        error, detail = ErrorKind.ENGINE_ERROR, f"the engine ended it: {completion.finish_reason}"
    return Rollout(
        prompt_ids=prompt_ids,
        token_ids=token_ids,
        logprobs=logprobs,
        text=completion.text,
        finish_reason=completion.finish_reason,
        weight_versions=[
            int(span.version)
            for span in completion.weight_versions or ()
            for _ in range(span.start, span.end)
        ],
        error=error,
        error_detail=detail,
    )
