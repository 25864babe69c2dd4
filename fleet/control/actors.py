"""The coordinator's Ray actor."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from operator import attrgetter
from pathlib import Path
from typing import Any

from fleet.config import dump_config
from fleet.control.coordinator import Coordinator
from fleet.control.desk import attend
from fleet.control.garbage import collect_less_often
from fleet.control.placement import Reservation
from fleet.control.remote import RayHardware
from fleet.plan import Plan, installed, memory
from fleet.rollout import Rollout
from fleet.runs.logs import send_output_to
from fleet.runs.writer import RunWriter


class CoordinatorActor:
    async def launch(
        self,
        plan: Plan,
        folder: Path,
        reservations: Mapping[str, Reservation],
        patience: float,
        identity: Mapping[str, Any],
    ) -> None:
        self._plan = plan
        collect_less_often()
        run = RunWriter(folder, dump_config(plan.config), resume=plan.config.resume)
        send_output_to(run.log_of("coordinator"))
        run.event(
            "run_opened",
            fleet=installed.fleet_version(),
            revision=plan.model.revision,
            config=run.config_file,
            **identity,
        )
        hardware = RayHardware(plan, reservations, patience)
        self._coordinator = Coordinator(
            plan.config, hardware, run, memory.weights(plan.model.shape)
        )
        self._coordinator.spawn(attend(self._coordinator, folder))

    async def attach(self) -> Plan:
        """For a client of another job."""
        await self._coordinator.until_started()
        return self._plan

    async def call(self, method: str, *args: Any) -> Any:
        """Any method of the Coordinator, by its dotted name."""
        result = attrgetter(method)(self._coordinator)(*args)
        return await result if asyncio.iscoroutine(result) else result

    async def stream(self, *args: Any) -> AsyncIterator[list[tuple[int, Rollout]]]:
        async with aclosing(self._coordinator.stream(*args)) as stream:
            async for finished in stream:
                yield finished

    async def ping(self) -> None:
        pass
