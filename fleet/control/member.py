"""What the coordinator knows of one replica."""

import asyncio
from dataclasses import dataclass, field

from fleet.control.health import Health
from fleet.engine.protocol import EngineInfo, Replica
from fleet.types import KernelStatus, ReplicaState, ReplicaStatus


@dataclass(eq=False)
class Member:
    name: str
    pool: str
    profile: str
    health: Health = field(default_factory=Health)
    reason: str | None = None
    replica: Replica = field(init=False, repr=False)
    info: EngineInfo | None = None
    """Of its latest engine. None until the first has started."""
    version: int | None = None
    """What it holds. None while that is in doubt."""
    kernel: KernelStatus | None = None
    lora_rank: int = 0
    """The largest adapter that its latest engine has room for."""
    in_flight: int = 0
    rollouts: int = 0
    non_finite: int = 0
    failing_prompts: set[int] = field(default_factory=set)
    """The hashes of those that gave one. All three are since its last load."""
    term: int = 0
    """Grows whenever it is taken out of service, which voids the calls that it was answering."""
    deadlines: set[asyncio.Timeout] = field(default_factory=set)
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def state(self) -> ReplicaState:
        return self.health.state

    @property
    def engine(self) -> EngineInfo:
        assert self.info
        return self.info

    @property
    def status(self) -> ReplicaStatus:
        down = ReplicaState.STARTING, ReplicaState.FAILED, ReplicaState.REMOVED
        info = None if self.state in down else self.info
        return ReplicaStatus(
            name=self.name,
            pool=self.pool,
            profile=self.profile,
            state=self.state,
            version=self.version if info else None,
            pid=info.pid if info else None,
            node=info.address if info else None,
            kernel=self.kernel,
            max_model_len=self.info.max_model_len if self.info else None,
            restarts=self.health.restarts,
            reason=self.reason,
        )

    def end_term(self) -> None:
        self.term += 1
        self.version = None
        for deadline in self.deadlines:
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time())
