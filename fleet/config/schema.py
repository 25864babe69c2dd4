"""Every config key, with its type, default and range."""

from dataclasses import dataclass, field
from typing import Any, Literal

from omegaconf import MISSING

from fleet.config.environment import Environment

DAY = 86_400
MAX_REPLICAS = 4096
TOKENS_PER_PASS = 2048
"""Of a worker of the built-in trainer, unless `train.micro_batch` is set."""
NOT_A_KEY = {"omegaconf_ignore": True}


def bounded(default: float | None, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass
class Pool:
    """Identical replicas."""

    profile: Literal["bf16", "nvfp4", "kimi_k3"] = "bf16"
    """Which kernels serve the weights."""
    replicas: int = bounded(1, 1, MAX_REPLICAS)
    """How many engines."""
    tensor_parallel: int = bounded(1, 1, 256)
    """Ranks in each engine."""
    span_nodes: bool = False
    """Let a replica's ranks lie on several nodes, through vLLM's Ray executor."""
    engine: dict[str, Any] = field(default_factory=dict)
    """vLLM engine arguments for this pool."""
    waive_deferral: bool = False
    """Serve even if K3's deferred finalization is off where it should be on."""
    canary_slack: float = bounded(1.0, 0.01, 1000)
    """Multiplies the profile's tolerances for the canary."""


@dataclass
class Weights:
    transport: Literal["auto", "object_store", "collective", "directory"] = "auto"
    """How a publish reaches the other nodes."""
    deltas: bool = True
    """Send only what changed. It needs a weight store on the sender's node too."""
    bucket_mib: int = bounded(64, 1, 4096)
    """The largest piece of a publish that travels at once."""
    store_dir: str | None = None
    """An existing folder on each node, to keep the weight store on disk. Default: in memory."""
    verify_first: bool = False
    """Verify each publish on one replica of every pool before touching the rest."""
    rolling: bool = False
    """Reload half of each pool at a time, while the other half serves."""


@dataclass
class Lora:
    """Replicas start ready to serve an adapter."""

    rank: int = bounded(16, 1, 512)
    """The largest that will be published."""


@dataclass
class Recovery:
    max_restarts: int = bounded(3, 0, 10**6)
    """For each replica, over the whole run."""
    min_replicas: int = bounded(1, 1, 10**6)
    """The fleet stops when fewer than this serve or can be brought back."""
    max_non_finite: int = bounded(8, 0, 10**9)
    """Non-finite rollouts since its last load, beyond which a replica is quarantined."""


@dataclass
class Timeouts:
    """Deadlines, in seconds."""

    placement: float = bounded(120.0, 0.1, DAY)
    """For a shared cluster to make room."""
    start: float = bounded(1800.0, 0.1, DAY)
    """For an engine to download its model and start."""
    rollout: float = bounded(1800.0, 0.001, DAY)
    """For one sample, from when it reaches a replica."""
    reload: float = bounded(120.0, 0.1, DAY)
    """For each stage of a publish, plus 10 s per GB."""
    heartbeat: float = bounded(300.0, 0.1, DAY)
    """For a replica to show that it is alive. It must outlast the slowest forward pass."""
    train: float = bounded(3600.0, 0.1, DAY)
    """For the built-in trainer to load, update, publish or save."""
    reward: float = bounded(60.0, 0.1, DAY)
    """For one call of a reward or a tool."""


@dataclass
class Dashboard:
    """The one that `fleet run` and `fleet serve` start."""

    port: int = bounded(8300, 0, 65_535)
    """On loopback. If it is taken, any that is free."""
    sinks: list[Literal["tensorboard", "wandb"]] = field(default_factory=list)
    """Where else each step's figures go."""


@dataclass
class Serve:
    """For `fleet serve`."""

    weights_root: str | None = None
    """The folder under which /update_weights may read. Without one, it is refused."""
    pool: str | None = None
    """The pool that answers, where pools differ in profile."""


@dataclass
class Task:
    """What the built-in loop learns."""

    dataset: str = "sums"
    """A JSONL, CSV or Parquet file, a hub name, reasoning-gym:NAME, or sums."""
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of load_dataset, or of the reasoning-gym task."""
    prompt_column: str = "prompt"
    """It holds text or chat messages."""
    answer_column: str = "answer"
    system: str | None = None
    """A system message, for prompts that have none."""
    chat: bool = True
    """false gives text to the model as it is, without a chat template."""
    reward: str | None = None
    """exact, math or module:function. Default: a generated task's own, or else exact."""
    held_out: int | str = 0
    """A number of problems, a file, or a split of the hub dataset."""
    split: Literal["content", "position"] = "content"
    """What chooses a number of held-out rows. A run that began with position must keep it."""
    eval_every: int = bounded(10, 1, 10**7)
    """Steps between evaluations. There is also one before the first, and one after the last."""
    tools: list[str] = field(default_factory=list)
    """Each is module:function."""
    max_turns: int = bounded(8, 1, 10_000)
    """Of the model, in an episode with tools."""
    workers: int = bounded(4, 1, 1024)
    """Processes for rewards and tools that are not async."""


@dataclass
class Train:
    """The built-in GRPO loop. The toy task has a few defaults of its own: see `load.TOY`."""

    steps: int = bounded(100, 1, 10**7)
    """Optimizer steps, each followed by a publish."""
    prompts: int = bounded(32, 1, 65_536)
    """Prompts per step."""
    samples: int = bounded(8, 2, 4096)
    """Rollouts per prompt: the group that advantages are relative to."""
    max_tokens: int = bounded(2048, 1, 1 << 22)
    """Per turn."""
    temperature: float = bounded(1.0, 0.01, 2)
    """Of the rollouts, and of the trainer's logprobs."""
    learning_rate: float = bounded(1e-6, 0, 1)
    """AdamW's."""
    importance_cap: float = bounded(2.0, 1, 1000)
    """Where the trainer-to-rollout probability ratio is truncated."""
    layers: int | None = bounded(None, 1, 10_000)
    """Train only the last so many layers. Default: the whole model."""
    micro_batch: int | None = bounded(None, 1, 65_536)
    """Rollouts per forward pass. Default: as many as fit in TOKENS_PER_PASS."""
    checkpoint_every: int = bounded(1, 1, 10**7)
    """Steps between checkpoints. The first and the last step always have one."""
    keep_checkpoints: int = bounded(2, 1, 10**7)
    """Older ones are deleted."""
    pool: str | None = None
    """The pool to draw rollouts from, where pools differ in profile."""
    workers: int = bounded(1, 1, 4096)
    """Several are a Ray Train run, over which FSDP2 shards the model."""
    gpus_per_worker: int | None = bounded(None, 0, 1)
    """Default: 1 on cuda, 0 on cpu."""


@dataclass
class Config:
    model: str = MISSING
    """A hub name or a folder."""
    pools: dict[str, Pool] = MISSING
    """By name. A pool's replicas are called name-0, name-1, ..."""
    run_dir: str | None = None
    """Default: a new timestamped folder under runs/."""
    resume: bool = False
    """Continue the run in run_dir, if there is one."""
    seed: int = bounded(0, 0, 2**32 - 1)
    """Every sample's seed derives from it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto follows the installed vLLM build."""
    engine: dict[str, Any] = field(default_factory=dict)
    """vLLM engine arguments for every pool. A pool's own take precedence."""
    guards: Literal["enforce", "record"] = "enforce"
    """record keeps a replica in service when a check fails. It is for experiments."""
    max_staleness: int = bounded(0, 0, 1000)
    """How many reloads a rollout may span. Above 0, generation overlaps training."""
    weights: Weights = field(default_factory=Weights)
    lora: Lora | None = None
    """Without it, the first adapter that is published restarts the replicas."""
    recovery: Recovery = field(default_factory=Recovery)
    timeouts: Timeouts = field(default_factory=Timeouts)
    dashboard: Dashboard = field(default_factory=Dashboard)
    serve: Serve = field(default_factory=Serve)
    task: Task = field(default_factory=Task)
    train: Train | None = field(default_factory=Train)
    """null for a fleet that only an outside trainer uses."""

    environment: Environment = field(default_factory=Environment, compare=False, metadata=NOT_A_KEY)
    """`load_config` notes which values came from the environment,"""
    given: frozenset[str] = field(default=frozenset(), compare=False, metadata=NOT_A_KEY)
    """and which keys were not left to their defaults."""
