"""One vLLM engine, which speaks in rollouts and weight versions.

vLLM reads its environment when it is imported, so `environment.configure` comes before this import.
"""

import asyncio
import itertools
import math
import os
import pickle
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from vllm import AsyncEngineArgs, RequestOutput, SamplingParams
from vllm.distributed.weight_transfer.base import (
    WeightTransferInitRequest,
    WeightTransferUpdateRequest,
)
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineGenerateError
from vllm.v1.metrics.reader import get_metrics_snapshot

from fleet.config import Pool
from fleet.engine import canary, lora, private
from fleet.engine.images import BadImage, ImageInputs
from fleet.engine.live import LiveChecks
from fleet.engine.outputs import Pieces, mend_text, to_rollout, to_sample
from fleet.engine.protocol import (
    CHANGED,
    DROPPED,
    Findings,
    Image,
    Progress,
    Purpose,
    Rank,
    Report,
    Request,
    WeightsDamaged,
)
from fleet.engine.sampling import can_continue, continues_grammars, parameters
from fleet.engine.worker import WorkerExtension, on_sm100
from fleet.errors import FleetError, RequestRefused, describe
from fleet.inflight import InFlight
from fleet.models.model import fetch
from fleet.packed import Packed, pack, unpack
from fleet.plan import PoolPlan
from fleet.profiles import PROFILES
from fleet.sync import adapter
from fleet.sync.layout import Share
from fleet.types import MAX_TOP_LOGPROBS, ErrorKind, Load, Rollout

P = ParamSpec("P")
R = TypeVar("R")

PART_BYTES = 4 << 30  # that a rank loads between two signs of progress
NO_ROOM_TO_WAKE = "it could not wake. Does another process, or the trainer, hold the GPU's memory?"
REFUSALS = (VLLMClientError, GracefulHTTPError)  # they fail a request, and the engine is sound
final_only = partial(SamplingParams, output_kind=RequestOutputKind.FINAL_ONLY)
greedy_ids = partial(final_only, temperature=0, ignore_eos=True, detokenize=False)
TRANSFORMERS_FORMATS = dict.fromkeys(["config_format", "load_format", "tokenizer_mode"], "hf")
"""vLLM would prefer Mistral's own, where a folder has both. Its names and tokens are not ours."""
CANARY = greedy_ids(max_tokens=canary.TOKENS, logprobs=MAX_TOP_LOGPROBS)


class Engine:
    def __init__(self, llm: AsyncLLM, parts: int, *, frozen: bool = False) -> None:
        """A `frozen` one never loads again, so its checkpoint may be in any format of vLLM's."""
        self.llm, self._parts, self._frozen = llm, parts, frozen
        self._at_start = Findings()
        self.progress = Progress()
        self._seconds: dict[object, float] = {}
        """What each step of a load took the last time."""
        self.ranks: tuple[Rank, ...] = ()
        self.whole: tuple[str, ...] = ()
        self._layout_has_adapter, self._layout_has_base = False, True
        self._base: Findings | None = None
        """Those of the last sound load of the checkpoint, while the engine still holds that."""
        self._images = ImageInputs(llm)
        self._live = LiveChecks(self._check_weights)
        self._streams = InFlight()
        self._request_ids = map(str, itertools.count())
        self._version, self._asleep = 0, False
        self._adapter: LoRARequest | None = None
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
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(model=str(folder), **arguments))
        await llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info={}))
        await llm.update_weight_version("0")
        return cls(llm, 1 + pool.weight_bytes // pool.ranks // PART_BYTES, frozen=pool.frozen)

    async def check_start(
        self, pool: Pool, node: str, prove: bool, *, sleeps: bool = False
    ) -> Findings:
        """Audit the cold start. With `prove`, also check that a reload gives what that gave."""
        watch = WorkerExtension.fleet_watch
        reports = await self._call(watch, pool.profile, pool.waive_deferral, self._frozen)
        ranks = await self._call(WorkerExtension.fleet_rank)
        self.ranks = tuple(Rank(own or node, share) for own, share, _ in ranks)
        self.whole = tuple(sorted({pattern for *_, whole in ranks for pattern in whole}))
        self._at_start = findings = Findings.of_ranks(reports)
        if prove and not (self._frozen or findings.violations or findings.faults):
            return await self._prove_reload(pool, sleeps) or findings
        return findings

    async def adaptable(self) -> tuple[str, ...]:
        return tuple((await self._call(WorkerExtension.fleet_adaptable))[0])

    async def shares(self) -> dict[int, Share]:
        shares = zip(self.ranks, await self._call(WorkerExtension.fleet_share), strict=True)
        return {rank.share: pickle.loads(share) for rank, share in shares}

    async def generate(self, request: Request) -> Packed:
        """Without its prompt, which the caller has."""
        return await self._checked(self._generate(request), _without_prompt)

    async def stream(self, request: Request, report: Report) -> Packed:
        pieces = Pieces(report, request.sampling.top_logprobs, self._streams)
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

    async def _check_weights(self) -> tuple[str | None, float]:
        ranks = await self._call(WorkerExtension.fleet_check)
        damage = (f"rank {rank}: {found}" for rank, (found, _) in enumerate(ranks) if found)
        if any(found for found, _ in ranks):
            self._base = None
        return next(damage, None), max(seconds for _, seconds in ranks)

    async def _generate(self, request: Request, pieces: Pieces | None = None) -> Rollout:
        begun, sampling, name = request.begun.unpack(), request.sampling, next(self._request_ids)
        first = begun.weight_versions[0] if begun.token_ids else self._version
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

    async def sleep(self) -> None:
        if not self._asleep:
            self._asleep, self._base = True, None
            await self._step("pause", self.llm.pause_generation(mode="abort", clear_cache=True))
            await self._step("keep", self._call(WorkerExtension.fleet_sleep))
            # The stores have the policy's weights. A frozen model's go to host memory.
            await self._step("sleep", self.llm.sleep(level=1 if self._frozen else 2))

    async def _wake_up(self) -> None:
        try:
            await self._step("wake", self.llm.wake_up())
        except Exception as error:  # vLLM passes a worker's on as text
            raise FleetError(f"{NO_ROOM_TO_WAKE} {describe(error)}") from error
        self._asleep = False

    async def _wake(self) -> str | None:
        """What did not survive the sleep, if anything."""
        await self._wake_up()
        ranks = await self._step("restore", self._call(WorkerExtension.fleet_wake))
        return next((f"rank {rank}: {lost}" for rank, lost in enumerate(ranks) if lost), None)

    async def reload(self, version: int, image: Image | None) -> Findings:
        if self._frozen:
            return await self._renew()
        if image and not os.path.exists(image.paths[self.ranks[0].node]):  # it would cost an engine
            raise RequestRefused("its node's weight store was lost")
        lost = await self._wake() if self._asleep else None
        update = self._update_of(image) if image else {}
        if image and not self._layout_has_base:
            findings = await self._load_adapter(version, update, image.checkpoint)
        else:
            findings = await self._load(version, update)
        if DROPPED in findings.faults and not findings.violations:  # later sleeps will keep it
            findings = await self._load(-1, {})  # since only the checkpoint has it
            if not (findings.violations or findings.faults):
                findings = await self._load(version, update)
        return replace(findings, faults={"wake": lost, **findings.faults}) if lost else findings

    async def _renew(self) -> Findings:
        """In place of a frozen model's load: empty the caches, and check that it is intact."""
        if self._asleep:
            await self._wake_up()
        await self._step("pause", self.llm.pause_generation(mode="abort", clear_cache=True))
        await self._step("renew", self._call(WorkerExtension.fleet_renew))
        damage, _ = await self._step("check", self._check_weights())
        await self._step("resume", self.llm.resume_generation())
        return replace(self._at_start, faults={CHANGED: damage} if damage else {})

    def _update_of(self, image: Image) -> dict[str, Any]:
        update: dict[str, Any] = {"sums": image.sums.tobytes(), "scrambled": image.scrambled}
        update["paths"] = [image.paths[rank.node] for rank in self.ranks]
        if image.layout:
            update["layout"] = pickle.dumps(image.layout)
            self._layout_has_adapter = any(map(adapter.is_factor, image.layout.manifest))
            self._layout_has_base = image.layout.has_base
        return update

    async def _prove_reload(self, pool: Pool, sleeps: bool) -> Findings | None:
        """Compare a reload with the cold start. Replicas that share a fault would agree on it.

        Scrambled weights go in first, since loading the same ones would hide what a load leaves
        stale. Returns None if the checkpoint itself is unsound, which its canary will report.
        """
        cold, again = await self.probe(), await self.probe()
        if canary.defect(cold, 0):
            return None
        noise = canary.SAME if canary.identical(cold, again) else PROFILES[pool.profile].peer_gap
        findings = await self._load(-1, {"scrambled": True}, Purpose.SURVEY)
        if findings.violations or findings.faults:
            return findings
        scrambled = await self.probe()
        if sleeps:
            findings = await self._prove_wake(findings)
            if findings.violations or findings.faults:
                return findings
        findings = await self._load(0, {}, Purpose.RESTORE)
        fault = canary.reload_fault(cold, scrambled, await self.probe(), pool.canary_slack * noise)
        return (
            replace(findings, faults={"reload": fault} | dict(findings.faults))
            if fault
            else findings
        )

    async def _prove_wake(self, scrambled: Findings) -> Findings:
        """The same load must give the same bytes after a sleep, and not the checkpoint's."""
        await self.sleep()
        lost, findings = await self._wake(), await self._load(-1, {"scrambled": True})
        before, after = scrambled.converted, findings.converted
        if not lost and before and after and before.sums != after.sums:
            lost = f"{after.first_difference(before.sums)} is not what was loaded when it woke"
        return replace(findings, faults={"wake": lost, **findings.faults}) if lost else findings

    async def _load(
        self, version: int, update: dict[str, Any], purpose: Purpose = Purpose.SERVE
    ) -> Findings:
        """On failure the engine stays paused: vLLM would resume on half-loaded weights."""
        llm, from_disk = self.llm, "paths" not in update
        adapter = self._layout_has_adapter and not from_disk
        base, self._base = self._base, None
        await self._step("pause", llm.pause_generation(mode="abort", clear_cache=True))  # drops KV
        await self._step("before", self._call(WorkerExtension.fleet_before_load, purpose))
        await self._step("start", llm.start_weight_update())
        for part in range(self._parts):
            info = update | {"part": part, "parts": self._parts}
            if from_disk:  # whose speed the last load says nothing of
                self._seconds.pop(part, None)
            request = WeightTransferUpdateRequest(update_info=info)
            await self._step(part, llm.update_weights(request))
            update = {"scrambled": update.get("scrambled", False)}
        await self._step("finish", llm.finish_weight_update(str(version)))
        self._version, self._adapter = version, lora.REQUEST if adapter else None
        checking = self._call(WorkerExtension.fleet_after_load, purpose)
        reports = await self._step(("after", adapter), checking)
        if any(report.get("to_pin") for report in reports):
            await self._step("pin", self._call(WorkerExtension.fleet_pin))
        await self._step("resume", llm.resume_generation())
        findings = Findings.of_ranks(reports)
        base = findings if from_disk and not update["scrambled"] else base
        if base and base.converted == findings.converted:
            self._base = None if findings.faults or findings.violations else base
        return findings

    async def _load_adapter(
        self, version: int, update: dict[str, Any], checkpoint: bytes | None
    ) -> Findings:
        """Beside version 0's weights, which their live checksums have to prove."""
        llm, base = self.llm, self._base
        if not (base and base.checkpoint and checkpoint in (None, base.checkpoint.sums)):
            base = await self._load(-1, {})
        await self._step("pause", llm.pause_generation(mode="abort", clear_cache=True))
        reports = await self._step(
            "adapter", self._call(WorkerExtension.fleet_load_adapter, update)
        )
        await self._step("label", llm.update_weight_version(str(version)))
        self._version, self._adapter = version, lora.REQUEST
        await self._step("resume", llm.resume_generation())
        findings = Findings.of_ranks(reports)
        faults, before, now = {**findings.faults, **base.faults}, base.converted, findings.converted
        if before and now and before.sums != now.sums:
            self._base = None
            faults["base"] = f"{now.first_difference(before.sums)} is no longer version 0's"
        violations = base.violations + findings.violations
        return replace(findings, faults=faults, violations=violations, checkpoint=base.checkpoint)

    async def _step(self, name: object, work: Awaitable[R]) -> R:
        steps, began = self.progress.steps, time.monotonic()
        self.progress = Progress(steps + 1, self._seconds.get(name, math.inf))
        result = await work
        self._seconds[name], self.progress = time.monotonic() - began, Progress(steps + 2)
        return result

    async def probe(self) -> canary.Probe:
        """The first with an adapter may have to compile its kernels."""
        return await self._step(("canary", bool(self._adapter)), self._probe())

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
        add = partial(self.llm.add_request, params=CANARY, lora_request=self._adapter)
        queues = [await add(next(self._request_ids), prompt) for prompt in prompts]
        await self.llm.resume_generation()
        return [to_sample(p, await queue.get()) for p, queue in zip(prompts, queues, strict=True)]

    async def ping(self) -> Load:
        await self.llm.check_health()
        if self.llm.get_num_unfinished_requests():  # idle ranks would spin for a while after it
            await self._call(WorkerExtension.fleet_ping)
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

    async def _call(
        self, method: Callable[Concatenate[WorkerExtension, P], R], *args: P.args, **named: P.kwargs
    ) -> list[R]:
        """Each rank's result. Only the name travels, since vLLM refuses to pickle a function."""
        return list(await self.llm.collective_rpc(method.__name__, args=args, kwargs=named))

    def _decode(self, token_ids: list[int], **options: bool) -> str:
        return str(self.llm.get_tokenizer().decode(token_ids, **options))

    async def _run(
        self, name: str, prompt: Any, pieces: Pieces | None, **sampling: Any
    ) -> RequestOutput:
        params = SamplingParams(**sampling) if pieces else final_only(**sampling)
        async for output in self.llm.generate(prompt, params, name, lora_request=self._adapter):
            if pieces and not pieces.take(output, self._version) and not output.finished:
                await self.llm.abort(name)
        return output


def _without_prompt(rollout: Rollout) -> Packed:
    return Packed.of(replace(rollout, prompt_ids=[]))


def engine_arguments(pool: PoolPlan) -> dict[str, Any]:
    """The plan's arguments, completed for the hardware that the replica landed on."""
    return {**pool.engine, **(PROFILES[pool.profile].sm100 if on_sm100() else {})}
