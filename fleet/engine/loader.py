"""Changes the weights that an engine holds: it loads them, and sleeps and wakes."""

import math
import os
import pickle
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest
from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from fleet.engine import lora
from fleet.engine.protocol import CHANGED, DROPPED, Findings, Image, Progress, Purpose, Rank
from fleet.engine.worker import WorkerExtension
from fleet.errors import FleetError, RequestRefused, describe
from fleet.sync import adapter

P = ParamSpec("P")
R = TypeVar("R")

NO_ROOM_TO_WAKE = "it could not wake. Does another process, or the trainer, hold the GPU's memory?"


class Loader:
    def __init__(self, llm: AsyncLLM, parts: int, *, frozen: bool) -> None:
        """A `frozen` model never loads again, so its checkpoint may be in any format of vLLM's."""
        self._llm, self._parts, self.frozen = llm, parts, frozen
        self.ranks: tuple[Rank, ...] = ()
        self.at_start, self.progress = Findings(), Progress()
        self.version, self._asleep = 0, False
        self.adapter: LoRARequest | None = None
        self._seconds: dict[object, float] = {}
        """What each step of a load took the last time."""
        self._layout_has_adapter, self._layout_has_base = False, True
        self._base: Findings | None = None
        """Those of the last sound load of the checkpoint, while the engine still holds that."""

    async def reload(self, version: int, image: Image | None) -> Findings:
        if self.frozen:
            return await self._renew()
        if image and not os.path.exists(image.paths[self.ranks[0].node]):  # it would cost an engine
            raise RequestRefused("its node's weight store was lost")
        lost = await self._wake() if self._asleep else None
        update = self._update_of(image) if image else {}
        if image and not self._layout_has_base:
            findings = await self._load_adapter(version, update, image.checkpoint)
        else:
            findings = await self.load(version, update)
        if DROPPED in findings.faults and not findings.violations:  # later sleeps will keep it
            findings = await self.load(-1, {})  # since only the checkpoint has it
            if not (findings.violations or findings.faults):
                findings = await self.load(version, update)
        return replace(findings, faults={"wake": lost, **findings.faults}) if lost else findings

    async def _renew(self) -> Findings:
        """In place of a frozen model's load: empty the caches, and check that it is intact."""
        if self._asleep:
            await self._wake_up()
        await self.step("pause", self._llm.pause_generation(mode="abort", clear_cache=True))
        await self.step("renew", self.call(WorkerExtension.fleet_renew))
        damage, _ = await self.step("check", self.check_weights())
        await self.step("resume", self._llm.resume_generation())
        return replace(self.at_start, faults={CHANGED: damage} if damage else {})

    def _update_of(self, image: Image) -> dict[str, Any]:
        update: dict[str, Any] = {"sums": image.sums.tobytes(), "scrambled": image.scrambled}
        update["paths"] = [image.paths[rank.node] for rank in self.ranks]
        if image.layout:
            update["layout"] = pickle.dumps(image.layout)
            self._layout_has_adapter = any(map(adapter.is_factor, image.layout.manifest))
            self._layout_has_base = image.layout.has_base
        return update

    async def load(
        self, version: int, update: dict[str, Any], purpose: Purpose = Purpose.SERVE
    ) -> Findings:
        """On failure the engine stays paused: vLLM would resume on half-loaded weights."""
        llm, from_disk = self._llm, "paths" not in update
        adapter = self._layout_has_adapter and not from_disk
        base, self._base = self._base, None
        await self.step("pause", llm.pause_generation(mode="abort", clear_cache=True))  # drops KV
        await self.step("before", self.call(WorkerExtension.fleet_before_load, purpose))
        await self.step("start", llm.start_weight_update())
        for part in range(self._parts):
            info = update | {"part": part, "parts": self._parts}
            if from_disk:  # whose speed the last load says nothing of
                self._seconds.pop(part, None)
            request = WeightTransferUpdateRequest(update_info=info)
            await self.step(part, llm.update_weights(request))
            update = {"scrambled": update.get("scrambled", False)}
        await self.step("finish", llm.finish_weight_update(str(version)))
        self.version, self.adapter = version, lora.REQUEST if adapter else None
        checking = self.call(WorkerExtension.fleet_after_load, purpose)
        reports = await self.step(("after", adapter), checking)
        if any(report.get("to_pin") for report in reports):
            await self.step("pin", self.call(WorkerExtension.fleet_pin))
        await self.step("resume", llm.resume_generation())
        findings = Findings.of_ranks(reports)
        base = findings if from_disk and not update["scrambled"] else base
        if base and base.converted == findings.converted:
            self._base = None if findings.faults or findings.violations else base
        return findings

    async def _load_adapter(
        self, version: int, update: dict[str, Any], checkpoint: bytes | None
    ) -> Findings:
        """Beside version 0's weights, which their live checksums have to prove."""
        llm, base = self._llm, self._base
        if not (base and base.checkpoint and checkpoint in (None, base.checkpoint.sums)):
            base = await self.load(-1, {})
        await self.step("pause", llm.pause_generation(mode="abort", clear_cache=True))
        reports = await self.step("adapter", self.call(WorkerExtension.fleet_load_adapter, update))
        await self.step("label", llm.update_weight_version(str(version)))
        self.version, self.adapter = version, lora.REQUEST
        await self.step("resume", llm.resume_generation())
        findings = Findings.of_ranks(reports)
        faults, before, now = {**findings.faults, **base.faults}, base.converted, findings.converted
        if before and now and before.sums != now.sums:
            self._base = None
            faults["base"] = f"{now.first_difference(before.sums)} is no longer version 0's"
        violations = base.violations + findings.violations
        return replace(findings, faults=faults, violations=violations, checkpoint=base.checkpoint)

    async def sleep(self) -> None:
        if not self._asleep:
            self._asleep, self._base = True, None
            await self.step("pause", self._llm.pause_generation(mode="abort", clear_cache=True))
            await self.step("keep", self.call(WorkerExtension.fleet_sleep))
            # The stores have the policy's weights. A frozen model's go to host memory.
            await self.step("sleep", self._llm.sleep(level=1 if self.frozen else 2))

    async def _wake_up(self) -> None:
        try:
            await self.step("wake", self._llm.wake_up())
        except Exception as error:  # vLLM passes a worker's on as text
            raise FleetError(f"{NO_ROOM_TO_WAKE} {describe(error)}") from error
        self._asleep = False

    async def _wake(self) -> str | None:
        """What did not survive the sleep, if anything."""
        await self._wake_up()
        ranks = await self.step("restore", self.call(WorkerExtension.fleet_wake))
        return next((f"rank {rank}: {lost}" for rank, lost in enumerate(ranks) if lost), None)

    async def prove_wake(self, scrambled: Findings) -> Findings:
        """The same load must give the same bytes after a sleep, and not the checkpoint's."""
        await self.sleep()
        lost, findings = await self._wake(), await self.load(-1, {"scrambled": True})
        before, after = scrambled.converted, findings.converted
        if not lost and before and after and before.sums != after.sums:
            lost = f"{after.first_difference(before.sums)} is not what was loaded when it woke"
        return replace(findings, faults={"wake": lost, **findings.faults}) if lost else findings

    async def check_weights(self) -> tuple[str | None, float]:
        ranks = await self.call(WorkerExtension.fleet_check)
        damage = (f"rank {rank}: {found}" for rank, (found, _) in enumerate(ranks) if found)
        if any(found for found, _ in ranks):
            self._base = None
        return next(damage, None), max(seconds for _, seconds in ranks)

    async def step(self, name: object, work: Awaitable[R]) -> R:
        steps, began = self.progress.steps, time.monotonic()
        self.progress = Progress(steps + 1, self._seconds.get(name, math.inf))
        result = await work
        self._seconds[name], self.progress = time.monotonic() - began, Progress(steps + 2)
        return result

    async def call(
        self, method: Callable[Concatenate[WorkerExtension, P], R], *args: P.args, **named: P.kwargs
    ) -> list[R]:
        """Each rank's result. Only the name travels, since vLLM refuses to pickle a function."""
        return list(await self._llm.collective_rpc(method.__name__, args=args, kwargs=named))
