"""Every config key. A test holds docs/configuration.md to these defaults, ranges and docstrings."""

from dataclasses import dataclass, field
from typing import Any, Literal

from omegaconf import MISSING

from fleet.config.environment import Environment

DAY = 86_400
MAX_REPLICAS = 4096
NOT_A_KEY = {"omegaconf_ignore": True}


def bounded(default: float | None, low: float, high: float) -> Any:
    return field(default=default, metadata={"range": (low, high)})


@dataclass
class Pool:
    """A group of identical replicas."""

    profile: str = "bf16"
    """How the weights are served: `bf16`, `fp8`, `nvfp4`, `kimi_k3`, or a profile that you add."""
    model: str | None = None
    """A model of the pool's own, such as a judge or a teacher. The pool is then frozen."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template of a frozen pool's model."""
    replicas: int = bounded(1, 1, MAX_REPLICAS)
    """How many vLLM engines the pool starts with."""
    tensor_parallel: int = bounded(1, 1, 256)
    """The ranks (worker processes) of each replica. It must divide the model's heads."""
    span_nodes: bool = False
    """Allow the ranks of one replica to be placed on several nodes."""
    engine: dict[str, Any] = field(default_factory=dict)
    """Arguments for vLLM's engine in this pool. They override the top-level `engine`."""
    waive_deferral: bool = False
    """Serve Kimi K3 even if deferred finalization is off where it should be on."""
    canary_slack: float = bounded(1.0, 0.01, 1000)
    """A factor on the tolerances of the canary, which compares logprobs after a reload."""


@dataclass
class Weights:
    transport: Literal["auto", "object_store", "collective", "directory"] = "auto"
    """How a publish reaches the other nodes."""
    deltas: bool = True
    """Send only what changed. The trainer's nodes then need weight stores too."""
    bucket_mib: int = bounded(64, 1, 4096)
    """The size, in MiB, of the largest piece of a publish that is sent at once."""
    store_dir: str | None = None
    """An existing folder on each node, to keep the weight store on disk and not in memory."""
    verify_first: bool = False
    """Verify each publish on one replica of every pool before the others load it."""
    rolling: bool = False
    """Reload half of each pool at a time. It needs a `max_staleness` of 1 or more."""
    frozen: list[str] = field(default_factory=list)
    """Patterns for tensors that the trainer may lack. Those that it lacks stay at version 0."""


@dataclass
class Lora:
    rank: int = bounded(16, 1, 512)
    """The rank that the built-in trainer trains, and the largest that you will publish."""
    alpha: float = bounded(32.0, 0.001, 10**6)
    """The built-in trainer's adapter is scaled by this, divided by its rank."""


@dataclass
class Recovery:
    max_restarts: int = bounded(3, 0, 10**6)
    """How often a replica may be restarted in a row, and then for each hour that it runs."""
    min_replicas: int = bounded(1, 1, 10**6)
    """The fleet stops when fewer of the policy's replicas than this serve or can come back."""
    max_non_finite: int = bounded(8, 0, 10**9)
    """How many non-finite rollouts a replica may give after a load before it is quarantined."""


@dataclass
class Timeouts:
    placement: float = bounded(120.0, 0.1, DAY)
    """Seconds to wait for room on a shared cluster. On a local one it is at most 10."""
    start: float = bounded(1800.0, 0.1, DAY)
    """Seconds for an engine to download its model and start."""
    rollout: float = bounded(1800.0, 0.001, DAY)
    """Seconds for one rollout, counted from when it reaches a replica."""
    reload: float = bounded(120.0, 0.1, DAY)
    """Seconds for one bucket, and with 10 more per GB, the most for any one step of a publish."""
    stall: float = bounded(20.0, 0.1, DAY)
    """Seconds that a publish, or a colocated trainer's turn, may go without a sign of progress."""
    heartbeat: float = bounded(300.0, 0.1, DAY)
    """Seconds for a replica to show that it is alive. Allow for the slowest forward pass."""
    train: float = bounded(3600.0, 0.1, DAY)
    """Seconds for the built-in trainer to load, update, publish or save."""
    reward: float = bounded(60.0, 0.1, DAY)
    """Seconds for one call of a reward or a tool."""


@dataclass
class Dashboard:
    """The dashboard that `fleet run` and `fleet serve` start."""

    port: int = bounded(8300, 0, 65_535)
    """The port of the run's dashboard, on loopback. If it is taken, a free one is used."""
    sinks: list[Literal["tensorboard", "wandb"]] = field(default_factory=list)
    """Where else to send each step's figures, as a list."""


@dataclass
class Serve:
    """The HTTP server that `fleet serve` starts."""

    weights_root: str | None = None
    """The folder under which `/update_weights` may read. Without it, updates are refused."""
    pool: str | None = None
    """The pool that answers over HTTP. It is required if the pools differ in profile."""
    parse_reasoning: bool = False
    """Give a chat's thinking as `reasoning` and not in `content`, even if it has no tools."""
    sessions: int = bounded(16_384, 1, 1 << 24)
    """How many sessions are kept. The one that has been unused the longest goes first."""
    session_seconds: float = bounded(3600.0, 0.1, DAY)
    """How long a session is kept after its last use."""


@dataclass
class Task:
    """What the built-in loop learns."""

    dataset: str | list[str] = "sums"
    """The problems: files or patterns, a hub name, `reasoning-gym:NAME`, `sums` or `shapes`."""
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments for `datasets.load_dataset` (`name`, `split`, ...) or a reasoning-gym task."""
    prompt_column: str = "prompt"
    """The column that holds the prompt, as text or chat messages. Dots reach inside a column."""
    answer_column: str = "answer"
    """The column of answers. It must exist if you set this, or the reward takes `answer`."""
    system: str | None = None
    """A system message for the prompts that have none."""
    chat: bool = True
    """`false` gives text to the model as it is, for a model without a chat template."""
    max_prompt_tokens: int | None = bounded(None, 1, 1 << 22)
    """Leave out the rows whose prompts are longer. By default, one that is too long is refused."""
    reward: str | list[str] | None = None
    """`exact`, `math`, your function, or a list. By default a generated task's own, or `exact`."""
    reward_weights: list[float] = field(default_factory=list)
    """A factor for each reward in their sum. By default each is 1."""
    held_out: int | str | list[str] = 0
    """What to evaluate on: a number of problems, files, or a split of the hub dataset."""
    split: Literal["content", "position"] = "content"
    """Choose held-out rows by their prompt or by their row number. A resume keeps the choice."""
    eval_every: int = bounded(10, 1, 10**7)
    """Steps between evaluations. One also runs before the first step and after the last."""
    eval_samples: int = bounded(1, 1, 4096)
    """How many rollouts each held-out problem gets. With several, pass@k is reported."""
    eval_temperature: float | None = bounded(None, 0, 2)
    """By default it is 0 for one sample, and `train.temperature` for several or for `distill`."""
    tools: list[str] = field(default_factory=list)
    """Functions that the model may call, each written as `module:function`."""
    max_turns: int = bounded(8, 1, 10_000)
    """The most turns that the model may take in one episode with tools."""
    workers: int = bounded(4, 1, 1024)
    """How many processes run the rewards that take `fleet`, and all that is not async."""


@dataclass
class Train:
    """The built-in loop. The toy task has a few defaults of its own: see `load.TOY`."""

    algorithm: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "distill"] = "grpo"
    """The recipe that turns rewards, or a teacher's logprobs, into a loss."""
    teacher: str | None = None
    """The frozen pool that `distill` learns from. It is required if there are several."""
    steps: int = bounded(100, 1, 10**7)
    """How many batches to train on. Each is followed by a publish."""
    updates: int = bounded(1, 1, 65_536)
    """How many optimizer steps each batch makes. Its rollouts are divided between them."""
    prompts: int = bounded(32, 1, 65_536)
    """How many prompts each step trains on."""
    samples: int = bounded(8, 1, 4096)
    """How many rollouts each prompt gets. Their rewards are compared within this group."""
    max_tokens: int = bounded(2048, 1, 1 << 22)
    """The most tokens that the model may write in one turn."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a turn. A reward sees the text with that string."""
    temperature: float = bounded(1.0, 0.01, 2)
    """The temperature of the rollouts, and of the trainer's logprobs for them."""
    learning_rate: float = bounded(1e-6, 0, 1)
    """The learning rate of AdamW."""
    warmup_steps: int = bounded(0, 0, 10**7)
    """The steps over which the learning rate rises to its full value."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls towards 0 after the warm-up."""
    clip_low: float | None = bounded(None, 0, 1)
    """The ratio to the batch's first policy is clipped at 1 minus this. By default the recipe's."""
    clip_high: float | None = bounded(None, 0, 1000)
    """That ratio is clipped at 1 plus this. By default it is the recipe's."""
    overlong_share: float | None = bounded(None, 0, 1)
    """The last share of `max_tokens`, in which a reply is penalized. By default the recipe's."""
    kl_weight: float = bounded(0.0, 0, 1000)
    """The weight in the loss of the KL divergence from the model that the run began with."""
    replay_routing: bool = False
    """Train a mixture of experts on the experts that the engine chose for each token."""
    importance_cap: float = bounded(2.0, 1, 1000)
    """The cap on a token's probability under the trainer, divided by that in the rollout."""
    layers: int | None = bounded(None, 1, 10_000)
    """Train only this many layers, counted from the last. By default the whole model trains."""
    pass_tokens: int = bounded(8192, 1, 1 << 24)
    """The tokens in one forward pass of each worker. A longer rollout has a pass to itself."""
    micro_batch: int | None = bounded(None, 1, 65_536)
    """The most rollouts in one forward pass of each worker, however short they are."""
    checkpoint_every: int = bounded(1, 1, 10**7)
    """Steps between checkpoints. The first and the last step always write one."""
    keep_checkpoints: int = bounded(2, 1, 10**7)
    """How many checkpoints to keep. Older ones are deleted."""
    pool: str | None = None
    """The pool that generates the rollouts. It is required if the pools differ in profile."""
    workers: int = bounded(1, 1, 4096)
    """How many processes train. With several, FSDP2 shards the model over them."""
    gpus_per_worker: int | None = bounded(None, 0, 1)
    """Whether each worker takes a GPU. By default it is 1 on `cuda` and 0 on `cpu`."""


@dataclass
class Config:
    model: str = MISSING
    """A hub name, a folder with safetensors weights, or `kimi-k3-miniature`."""
    pools: dict[str, Pool] = MISSING
    """Groups of identical replicas, by name. A pool's replicas are `NAME-0`, `NAME-1`, ..."""
    run_dir: str | None = None
    """The run directory. By default it is a new folder, `runs/<time>-<random>`."""
    resume: bool = False
    """Continue the run in `run_dir`. Without this, a folder that holds a run is refused."""
    seed: int = bounded(0, 0, 2**32 - 1)
    """The number from which every sample's seed is derived."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the replicas run. `auto` follows the installed build of vLLM."""
    engine: dict[str, Any] = field(default_factory=dict)
    """Arguments for vLLM's engine, in every pool."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the model's chat template, such as `enable_thinking`."""
    guards: Literal["enforce", "record"] = "enforce"
    """`record` logs a failed check but keeps the replica in service. It is for experiments."""
    max_staleness: int = bounded(0, 0, 1000)
    """How many reloads a request may span. Above 0, generation overlaps training."""
    colocate: bool = False
    """The trainer takes turns with the replicas on their GPUs, and they sleep while it works."""
    weights: Weights = field(default_factory=Weights)
    lora: Lora | None = None
    """Set it to train a LoRA adapter, or to start with room for your own trainer's."""
    recovery: Recovery = field(default_factory=Recovery)
    timeouts: Timeouts = field(default_factory=Timeouts)
    dashboard: Dashboard = field(default_factory=Dashboard)
    serve: Serve = field(default_factory=Serve)
    task: Task = field(default_factory=Task)
    train: Train | None = field(default_factory=Train)
    """The built-in trainer. Set it to `null` if only your own trainer uses the fleet."""

    environment: Environment = field(default_factory=Environment, compare=False, metadata=NOT_A_KEY)
    """Which values came from the environment. `load_config` fills this in."""
    given: frozenset[str] = field(default=frozenset(), compare=False, metadata=NOT_A_KEY)
    """Which keys the user set. `load_config` fills this in too."""

    @property
    def policy_pools(self) -> dict[str, Pool]:
        """Those that serve `model`, and are published to."""
        return {name: pool for name, pool in self.pools.items() if pool.model is None}

    @property
    def frozen_pools(self) -> dict[str, Pool]:
        return {name: pool for name, pool in self.pools.items() if pool.model is not None}

    @property
    def mixes_profiles(self) -> bool:
        """Whether the policy's pools differ in their numerics, so that a call must name one."""
        return len({pool.profile for pool in self.policy_pools.values()}) > 1

    @property
    def teacher(self) -> str | None:
        """The pool that the built-in trainer distils from, if it does."""
        if not (self.train and self.train.algorithm == "distill"):
            return None
        return self.train.teacher or next(iter(self.frozen_pools), None)
