"""Combine a config with its model's shape into engine arguments and resource requests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

from omegaconf import OmegaConf

from fleet.config import Config, Train
from fleet.config.schema import Lora
from fleet.errors import ConfigError
from fleet.models import published
from fleet.models.frozen import check_frozen
from fleet.models.images import MAX_IMAGES
from fleet.models.model import Model, fetch
from fleet.models.prompts import PromptEncoder
from fleet.plan import architectures, checks, installed, memory
from fleet.plan.checks import PROCESSOR_OPTIONS
from fleet.plan.resume import resumed
from fleet.profiles import EVERY_PROFILE, PROFILES, Profile

# GPUs and memory are what runs out. A whole CPU per rank would keep the fleet off small machines.
CPU_PER_RANK = 0.1
CPU_MAX_MODEL_LEN = 4096
EXECUTORS = {"cuda": "mp", "cpu": "fleet.engine.cpu.executors.ForkingExecutor"}
SPANNING_EXECUTORS = {"cuda": "ray", "cpu": "fleet.engine.cpu.executors.CpuRayExecutor"}
CPU_ROUTING = {
    "scheduler_cls": "fleet.engine.cpu.routing.RoutingScheduler",
    "worker_cls": "fleet.engine.cpu.routing.RoutingWorker",
}


@dataclass(frozen=True)
class PoolPlan:
    name: str
    model: Model
    frozen: bool
    """Whether the model is the pool's own, so that it is never published to."""
    profile: str
    replicas: list[str]
    ranks: int
    engine: dict[str, Any]
    """vLLM's arguments, but for the model's path."""
    weight_bytes: int
    kv_bytes: int
    """Per replica, as are the weights. On GPUs, by default what one full sequence needs."""
    resources: dict[str, float]
    """What Ray reserves for each replica."""
    spans_nodes: bool = False
    budget: int | None = None
    """Each replica's bytes of every GPU that it shares, with other replicas or with a trainer."""
    kernels: str | None = None
    """What vLLM will choose, once the GPUs are known."""

    @property
    def max_model_len(self) -> int:
        return int(self.engine.get("max_model_len", self.model.shape.max_positions))

    @property
    def max_images(self) -> int:
        """In one prompt."""
        if not self.model.shape.takes_images or self.engine.get("language_model_only"):
            return 0
        limit = (self.engine.get("limit_mm_per_prompt") or {}).get("image", MAX_IMAGES)
        return int(limit.get("count", MAX_IMAGES) if isinstance(limit, Mapping) else limit)

    @property
    def bundles(self) -> list[dict[str, float]]:
        """Each lies on one node."""
        if not self.spans_nodes:
            return [self.resources]
        share = {kind: round(amount / self.ranks, 1) for kind, amount in self.resources.items()}
        return [share | {"memory": int(share["memory"])}] * self.ranks


@dataclass(frozen=True)
class TrainerPlan:
    workers: int
    state_bytes: int
    resources: dict[str, float]
    """What Ray reserves for each worker."""
    budget: int | None = None
    """Each worker's bytes of a GPU that it shares. Under colocation, those of its turn."""


@dataclass(frozen=True)
class Plan:
    config: Config
    model: Model
    device: str
    pools: list[PoolPlan]
    trainer: TrainerPlan | None
    trainer_gpus: float = 0
    """For each process of a trainer, built in or outside: 1, a fraction, or 0 on CPUs."""

    @property
    def policy_pools(self) -> list[PoolPlan]:
        return [pool for pool in self.pools if not pool.frozen]

    @property
    def revisions(self) -> dict[str, Any]:
        """The models' hub commits, as the `run_opened` event has them for a resume."""
        frozen = {pool.name: pool.model.revision for pool in self.pools if pool.frozen}
        return {"revision": self.model.revision, "pool_revisions": frozen}

    @property
    def ranks(self) -> int:
        return sum(len(pool.replicas) * pool.ranks for pool in self.pools)

    @property
    def takes_turns(self) -> bool:
        """Whether the trainer uses the replicas' GPUs, and so reserves none."""
        return self.config.colocate and self.device == "cuda"

    @property
    def trainer_workers(self) -> int:
        return self.trainer.workers if self.trainer else 1

    @property
    def export_profile(self) -> Profile:
        """The one that exports a publish. Any pool's will do, since they all export alike."""
        return PROFILES[self.policy_pools[0].profile]

    @property
    def processor_options(self) -> dict[str, Any]:
        """For the model's image processor, in the client, the engines and the trainer alike."""
        return dict(self.config.engine.get(PROCESSOR_OPTIONS) or {})

    @property
    def trusts_remote_code(self) -> bool:
        """Of the policy's checkpoint."""
        return any(pool.engine.get("trust_remote_code") for pool in self.policy_pools)

    def encoder(self, context: Callable[[], int], pool: str | None = None) -> PromptEncoder:
        """For the model of this pool, or else the policy. `context` is the longest sequence."""
        settings = self.config.frozen_pools.get(pool or "")
        pools = [one for one in self.pools if one.name == pool] if settings else self.policy_pools
        return PromptEncoder(
            pools[0].model,
            trust_remote_code=any(one.engine.get("trust_remote_code") for one in pools),
            context=context,
            options=(settings or self.config).chat_template_kwargs,
            processor_options=pools[0].engine.get(PROCESSOR_OPTIONS),
            max_images=max(one.max_images for one in pools),
        )

    @property
    def cpus(self) -> float:
        return CPU_PER_RANK * (self.ranks + self.trainer_workers)


def make_plan(config: Config, *, to_start: bool = True) -> Plan:
    """Raises ConfigError. A plan that is not `to_start` may have a model that cannot be fetched."""
    checks.check_run_dir(config.run_dir)
    checks.check_sinks("dashboard.sinks", config.dashboard.sinks)
    checks.check_profile_names(config)
    checks.check_chat_template_kwargs(config.chat_template_kwargs)
    config, revisions = resumed(config)
    model = find_model(config.model, revision=revisions.get(None), for_planning=not to_start)
    if config.weights.frozen:
        check_frozen(fetch(model, weights=False), config.weights.frozen)
    device = _choose_device(config)
    checks.check_engine_arguments("engine", config.engine, model.shape)
    models = dict.fromkeys(config.pools, model) | {
        name: _find_frozen(name, str(pool.model), revisions.get(name), for_planning=not to_start)
        for name, pool in config.frozen_pools.items()
    }
    pools = [_plan_pool(config, name, models[name], device) for name in config.pools]
    checks.check_one_export(config)
    if takes_turns := config.colocate and device == "cuda":
        checks.check_colocation(config)
    asked = config.train.gpus_per_worker if config.train else None
    gpus = int(device == "cuda") if asked is None else asked
    train = config.train
    trainer = _plan_trainer(train, config.lora, model, gpus, takes_turns) if train else None
    return Plan(config, model, device, pools, trainer, gpus)


def find_model(name: str, *, revision: str | None = None, for_planning: bool = False) -> Model:
    for profile in PROFILES.values():
        if model := profile.find_model(name, for_planning=for_planning):
            return model
    known = published.find(name) if for_planning and not revision else None
    return known or Model.find(name, revision=revision)


def _find_frozen(pool: str, name: str, revision: str | None, *, for_planning: bool) -> Model:
    try:
        return find_model(name, revision=revision, for_planning=for_planning)
    except ConfigError as error:
        raise ConfigError(f"pools.{pool}.{error}") from None


def _choose_device(config: Config) -> str:
    if config.device != "auto":
        return config.device
    if (version := installed.vllm_version()) is None:
        raise ConfigError("device: vLLM is not installed here. Install it, or set cpu or cuda.")
    return installed.device_of(version)


def _plan_pool(config: Config, name: str, model: Model, device: str) -> PoolPlan:
    pool, ranks, shape = config.pools[name], config.pools[name].tensor_parallel, model.shape
    frozen = pool.model is not None
    checks.check_topology(f"pools.{name}", pool, shape)
    checks.check_engine_arguments(f"pools.{name}.engine", pool.engine, shape)
    checks.check_pool_model(name, config, shape)
    profile = PROFILES[pool.profile]
    checks.check_profile(name, config, shape, device)
    spans = pool.span_nodes and ranks > 1
    executors = SPANNING_EXECUTORS if spans else EXECUTORS
    engine = {
        **_merge(profile.cuda_defaults if device == "cuda" else {}, config.engine, pool.engine),
        **EVERY_PROFILE,
        **profile.fixed,
        "seed": config.seed,
        "tensor_parallel_size": ranks,
        # Left unset inside a placement group, vLLM would choose its Ray executor.
        "distributed_executor_backend": "uni" if ranks == 1 else executors[device],
    }
    key = f"pools.{name}.model" if frozen else "model"
    architectures.check_served(key, model, engine, device, lora=bool(config.lora) and not frozen)
    train = None if frozen else config.train
    if train and train.replay_routing and train.pool in (None, name):
        if not shape.experts:
            raise ConfigError("train.replay_routing: the model has no experts")
        engine[checks.ROUTED_EXPERTS] = True
    checks.check_experts(name, engine, shape)
    if shape.takes_images:
        engine.setdefault("mm_processor_cache_gb", 0)  # engine/images.py goes around it
        if device == "cpu":  # which sizes nothing by that run
            engine.setdefault("skip_mm_profiling", True)
    weight_bytes = memory.weights(shape)
    resources = {"CPU": round(CPU_PER_RANK * ranks, 1), "memory": memory.engine_processes(ranks)}
    if device == "cpu":
        length = engine.setdefault("max_model_len", min(shape.max_positions, CPU_MAX_MODEL_LEN))
        kv = memory.kv_per_rank(shape, ranks, max(memory.CPU_KV_TOKENS, 2 * length))
        engine["kv_cache_memory_bytes"] = engine.get("kv_cache_memory_bytes") or kv
        engine.setdefault("enforce_eager", True)
        if engine.pop(checks.ROUTED_EXPERTS, False):
            engine |= CPU_ROUTING
        kv_bytes = ranks * engine["kv_cache_memory_bytes"]
        resources["memory"] += weight_bytes + kv_bytes
    else:
        length = engine.get("max_model_len", shape.max_positions)
        kv = memory.kv_on_gpu(shape, engine, ranks, length)
        if shape.full_attention:
            checks.check_kv_cache(name, config, kv, length)
        kv_bytes = ranks * (engine.get("kv_cache_memory_bytes") or kv)
        # Left unset, vLLM 0.36 takes all of a GPU.
        utilization = engine.get("gpu_memory_utilization") or memory.GPU_UTILIZATION
        engine["gpu_memory_utilization"] = utilization
        if config.colocate:
            engine["enable_sleep_mode"] = True
            resources["memory"] += weight_bytes * frozen  # where they go while it sleeps
        resources["GPU"] = ranks
    replicas = [f"{name}-{index}" for index in range(pool.replicas)]
    sizes = weight_bytes, kv_bytes, resources
    planned = PoolPlan(name, model, frozen, pool.profile, replicas, ranks, engine, *sizes, spans)
    if planned.max_images:
        checks.check_processor(f"pools.{name}." * frozen, model, engine)
    return planned


def _merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Deeply, so that setting one key of `compilation_config` keeps the profile's others."""
    return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.merge(*map(dict, layers))))


def _plan_trainer(
    train: Train, lora: Lora | None, model: Model, gpus: int, takes_turns: bool
) -> TrainerPlan:
    shape = model.shape
    if shape.quantization and not model.loader:
        raise ConfigError("train: the built-in trainer cannot hold this model. Set train: null")
    architectures.check_trainable(model)
    if train.layers is not None and train.layers > shape.layers:
        raise ConfigError(f"train.layers: the model has only {shape.layers}")
    state_bytes = memory.trainer_state(shape, train.layers, lora) // train.workers
    resources, on_host = {"CPU": CPU_PER_RANK}, 0
    if takes_turns:
        on_host = memory.optimizer_at_rest(shape, train.layers, lora) // train.workers
    elif gpus:
        resources["GPU"] = gpus
    else:
        on_host = state_bytes
    on_host += memory.reference(shape, train, lora) // train.workers
    resources["memory"] = memory.PROCESS + max(on_host, memory.trainer_loading(shape))
    return TrainerPlan(train.workers, state_bytes, resources)
