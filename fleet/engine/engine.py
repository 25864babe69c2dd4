"""One vLLM engine, which speaks in rollouts and weight versions.

vLLM reads its environment when it is imported, so `environment.configure` comes before this import.
"""

import asyncio
import itertools
import math
import pickle
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from vllm import AsyncEngineArgs, RequestOutput, SamplingParams
from vllm.distributed.weight_transfer.base import WeightTransferInitRequest
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineGenerateError
from vllm.v1.metrics.reader import get_metrics_snapshot

from fleet.config import Pool
from fleet.engine import canary, lora, private
from fleet.engine.images import BadImage, ImageInputs
from fleet.engine.live import LiveChecks
from fleet.engine.loader import Loader
from fleet.engine.outputs import PieceReporter, mend_text, to_rollout, to_sample
from fleet.engine.protocol import Findings, Purpose, Rank, Report, Request, WeightsDamaged
from fleet.engine.sampling import can_continue, continues_grammars, parameters
from fleet.engine.worker import WorkerExtension, on_sm100
from fleet.errors import RequestRefused, describe
from fleet.inflight import InFlight
from fleet.models.model import fetch
from fleet.packed import Packed, pack, unpack
from fleet.plan import PoolPlan
from fleet.profiles import PROFILES
from fleet.sync.layout import Share
from fleet.types import MAX_TOP_LOGPROBS, ErrorKind, Load, Rollout

R = TypeVar("R")

PART_BYTES = 4 << 30  # that a rank loads between two signs of progress
REFUSALS = (VLLMClientError, GracefulHTTPError)  # they fail a request, and the engine is sound
final_only = partial(SamplingParams, output_kind=RequestOutputKind.FINAL_ONLY)
greedy_ids = partial(final_only, temperature=0, ignore_eos=True, detokenize=False)
TRANSFORMERS_FORMATS = dict.fromkeys(["config_format", "load_format", "tokenizer_mode"], "hf")
"""vLLM would prefer Mistral's own, where a folder has both. Its names and tokens are not ours."""
CANARY = greedy_ids(max_tokens=canary.TOKENS, logprobs=MAX_TOP_LOGPROBS)


class Engine:
    def __init__(self, llm: AsyncLLM, loader: Loader) -> None:
        self.llm, self.loader = llm, loader
        self.whole: tuple[str, ...] = ()
        self._images = ImageInputs(llm)
        self._live = LiveChecks(self.loader.check_weights)
        self._streams = InFlight()
        self._request_ids = map(str, itertools.count())
        self._oldest: dict[str, float] = {}
        """For each request in flight, the version of its first token, or -inf if it must finish."""
        self._interrupted: set[str] = set()
        self._grammars = continues_grammars(llm.vllm_config)
        self.max_model_len: int = llm.model_config.max_model_len

    @classmethod
    async def create(cls, pool: PoolPlan, lora_rank: int) -> Self:
        """Load version 0, with room for an adapter if `lora_rank` is above 0."""
        arguments = engine_arguments(pool) | (lora.engine_arguments(lora_rank) if lora_rank else {})
        folder = fetch(pool.model)
        formats = TRANSFORMERS_FORMATS if any(folder.glob("consolidated*.safetensors")) else {}
        arguments = formats | private.ONE_GRAMMAR_BACKEND | arguments
        private.leave_logprobs_undecoded()
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(folder), **arguments))
        await llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info={}))
        await llm.update_weight_version("0")
        parts = 1 + pool.weight_bytes // pool.ranks // PART_BYTES
        return cls(llm, Loader(llm, parts, frozen=pool.frozen))

    async def check_start(
        self, pool: Pool, node: str, prove: bool, *, sleeps: bool = False
    ) -> Findings:
        """Audit the cold start. With `prove`, also check that a reload gives what that gave."""
        loader, watch = self.loader, WorkerExtension.fleet_watch
        reports = await loader.call(watch, pool.profile, pool.waive_deferral, loader.frozen)
        ranks = await loader.call(WorkerExtension.fleet_rank)
        loader.ranks = tuple(Rank(own or node, share) for own, share, _ in ranks)
        self.whole = tuple(sorted({pattern for *_, whole in ranks for pattern in whole}))
        loader.at_start = findings = Findings.of_ranks(reports)
        if prove and not (loader.frozen or findings.violations or findings.faults):
            return await self._prove_reload(pool, sleeps) or findings
        return findings

    async def adaptable(self) -> tuple[str, ...]:
        return tuple((await self.loader.call(WorkerExtension.fleet_adaptable))[0])

    async def shares(self) -> dict[int, Share]:
        shares = await self.loader.call(WorkerExtension.fleet_share)
        pairs = zip(self.loader.ranks, shares, strict=True)
        return {rank.share: pickle.loads(share) for rank, share in pairs}

    async def generate(self, request: Request) -> Packed:
        """Without its prompt, which the caller has."""
        return await self._checked(self._generate(request), _without_prompt)

    async def stream(self, request: Request, report: Report) -> Packed:
        pieces = PieceReporter(report, request.sampling.top_logprobs, self._streams)
        with self._streams.one():
            return await self._checked(self._generate(request, pieces), _without_prompt)

    async def score(self, sequence: Packed) -> bytes:
        scoring = self._score(unpack(sequence.prompt_ids), sequence.images)
        return await self._checked(scoring, partial(pack, kind="f"))

    async def _checked(self, work: Awaitable[Any], packed: Callable[[Any], R]) -> R:
        with self._live.requests.one():
            result = packed(await work)
        if damage := await self._live.next_check():
            raise WeightsDamaged(damage, result)
        return result

    async def _generate(self, request: Request, pieces: PieceReporter | None = None) -> Rollout:
        begun, sampling, name = request.begun.unpack(), request.sampling, next(self._request_ids)
        first = begun.weight_versions[0] if begun.token_ids else self.loader.version
        self._oldest[name] = first if can_continue(request, self._grammars) else -math.inf
        try:
            async with asyncio.timeout(request.timeout):  # vLLM aborts a cancelled request
                prompt = await self._images.prompt(begun.prompt_ids, begun.images, begun.token_ids)
                output = await self._run(name, prompt, pieces, **parameters(request))
        except TimeoutError:
            error, detail = ErrorKind.TIMEOUT, f"unfinished after {request.timeout:g} s"
        except BadImage as refusal:
            error, detail = ErrorKind.INVALID_PROMPT, str(refusal)
        except REFUSALS as refusal:
            error, detail = ErrorKind.ENGINE_ERROR, describe(refusal)
        except EngineGenerateError as failure:  # as when vLLM stumbles over a malformed grammar
            if self.llm.errored:
                raise
            error, detail = ErrorKind.ENGINE_ERROR, describe(failure.__cause__ or failure)
        else:
            rollout = to_rollout(begun, output, sampling, interrupted=name in self._interrupted)
            decode = partial(self._decode, skip_special_tokens=sampling.skip_special_tokens)
            return mend_text(rollout, sampling, decode) if begun.token_ids else rollout
        finally:
            del self._oldest[name]
            self._interrupted.discard(name)
        return Rollout(prompt_ids=begun.prompt_ids, error=error, error_detail=detail)

    async def interrupt(self, oldest: int) -> None:
        names = [name for name, version in self._oldest.items() if version >= oldest]
        self._interrupted.update(names)
        await self.llm.abort(names)

    async def _score(self, token_ids: list[int], images: Sequence[bytes]) -> list[float]:
        # vLLM takes no prompt of the full length, so the last token is scored as a candidate
        # for the next one. Greedy sampling leaves its logprob raw.
        *before, last = token_ids
        scoring = {"max_tokens": 1, "prompt_logprobs": 0, "logprob_token_ids": [last]}
        try:
            prompt = await self._images.prompt(before, images)
            output = await self._run(
                next(self._request_ids), prompt, None, temperature=0, **scoring
            )
        except (*REFUSALS, BadImage) as refusal:
            raise RequestRefused(f"the engine refused a sequence: {describe(refusal)}") from None
        positions = [*output.prompt_logprobs, *output.outputs[0].logprobs][1:]
        return [at[token].logprob for at, token in zip(positions, token_ids[1:], strict=True)]

    async def _prove_reload(self, pool: Pool, sleeps: bool) -> Findings | None:
        """Compare a reload with the cold start. Replicas that share a fault would agree on it.

        Scrambled weights go in first, since loading the same ones would hide what a load leaves
        stale. Returns None if the checkpoint itself is unsound, which its canary will report.
        """
        cold, again = await self.probe(), await self.probe()
        if canary.defect(cold, 0):
            return None
        noise = canary.SAME if canary.identical(cold, again) else PROFILES[pool.profile].peer_gap
        findings = await self.loader.load(-1, {"scrambled": True}, Purpose.SURVEY)
        if findings.violations or findings.faults:
            return findings
        scrambled = await self.probe()
        if sleeps:
            findings = await self.loader.prove_wake(findings)
            if findings.violations or findings.faults:
                return findings
        findings = await self.loader.load(0, {}, Purpose.RESTORE)
        fault = canary.reload_fault(cold, scrambled, await self.probe(), pool.canary_slack * noise)
        return (
            replace(findings, faults={"reload": fault} | dict(findings.faults))
            if fault
            else findings
        )

    async def probe(self) -> canary.Probe:
        """The first with an adapter may have to compile its kernels."""
        return await self.loader.step(("canary", bool(self.loader.adapter)), self._probe())

    async def _probe(self) -> canary.Probe:
        """Run the canary as one batch, so that the replicas of a pool round alike."""
        room = max(1, self.max_model_len - canary.TOKENS)
        encode = self.llm.get_tokenizer().encode
        prompts = [await self._images.prompt(encode(text)[:room], ()) for text in canary.PROMPTS]
        if self._images.limit:
            tokens = (await self._images.process(image := canary.image())).tokens
            for text in canary.IMAGE_PROMPTS:
                if len(ids := encode("") + tokens + encode(text, add_special_tokens=False)) <= room:
                    prompts.append(await self._images.prompt(ids, [image]))
        await self.llm.pause_generation(mode="keep", clear_cache=False)
        add = partial(self.llm.add_request, params=CANARY, lora_request=self.loader.adapter)
        queues = [await add(next(self._request_ids), prompt) for prompt in prompts]
        await self.llm.resume_generation()
        return [to_sample(p, await queue.get()) for p, queue in zip(prompts, queues, strict=True)]

    async def ping(self) -> Load:
        await self.llm.check_health()
        if self.llm.get_num_unfinished_requests():  # idle ranks would spin for a while after it
            await self.loader.call(WorkerExtension.fleet_ping)
        metrics = {m.name: getattr(m, "value", 0) for m in get_metrics_snapshot()}
        return Load(
            running=int(metrics.get("vllm:num_requests_running", 0)),
            waiting=int(metrics.get("vllm:num_requests_waiting", 0)),
            preemptions=metrics.get("vllm:num_preemptions", 0),
            kv_usage=metrics.get("vllm:kv_cache_usage_perc", 0.0),
            kv_tokens=self.llm.vllm_config.cache_config.kv_cache_size_tokens or 0,
        )

    def stop(self) -> None:
        self.llm.shutdown()

    def _decode(self, token_ids: list[int], **options: bool) -> str:
        return str(self.llm.get_tokenizer().decode(token_ids, **options))

    async def _run(
        self, name: str, prompt: Any, pieces: PieceReporter | None, **sampling: Any
    ) -> RequestOutput:
        params = SamplingParams(**sampling) if pieces else final_only(**sampling)
        async for output in self.llm.generate(
            prompt, params, name, lora_request=self.loader.adapter
        ):
            if pieces and not pieces.take(output, self.loader.version) and not output.finished:
                await self.llm.abort(name)
        return output


def _without_prompt(rollout: Rollout) -> Packed:
    return Packed.of(replace(rollout, prompt_ids=[]))


def engine_arguments(pool: PoolPlan) -> dict[str, Any]:
    """The plan's arguments, completed for the hardware that the replica landed on."""
    return {**pool.engine, **(PROFILES[pool.profile].sm100 if on_sm100() else {})}
